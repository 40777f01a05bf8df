"""A cheap check that a standby still equals its ward."""

import torch
from torch import Tensor

from shardwise.elastic.shares import Share, read

_BITS = {1: torch.int8, 2: torch.int16}
# Different kernels differ in the last bits, and Adam's state soon forgets such differences.
_TOLERANCE = 1e-4


def fingerprint(share: Share, *, exact: bool) -> Tensor:
    """A number for each slot, from one read of its tensors: a sum of their bits, or of their norms."""
    rows = []
    for tensors in share.tensors:
        terms = [_checksum(read(value)) if exact else _norm(read(value)) for value in tensors.values()]
        device = terms[0].device
        rows.append(torch.stack([term.to(device) for term in terms]).sum())
    return torch.stack([row.to(rows[0].device) for row in rows]).cpu()


def matches(ours: Tensor, theirs: Tensor, *, exact: bool) -> bool:
    return torch.equal(ours, theirs) if exact else torch.allclose(ours, theirs, _TOLERANCE, 0.0, equal_nan=True)


def _checksum(values: Tensor) -> Tensor:
    bits = values.as_strided((len(values),), (1,)).view(_BITS.get(values.itemsize, torch.int32))
    return bits.sum(dtype=bits.dtype).double()  # It wraps around, so the order of adding does not matter.


def _norm(values: Tensor) -> Tensor:
    is_inexact = values.is_floating_point() or values.is_complex()
    # In blocks, as a CPU adds a long run of fp32 squares up with an error above the tolerance.
    blocks = (values if is_inexact else values.float()).split(1 << 16)
    return torch.stack(torch._foreach_norm(blocks)).double().norm() if len(values) else values.new_zeros(()).double()
