"""Moving tensors to and from the meta device without replacing them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def replace_data(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, which torch refuses across the meta device. Identity, class and attributes stay.

    `torch.utils.swap_tensors` would swap the last two as well, and refuses the weights of an LSTM.
    """
    torch._C._swap_tensor_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))


@contextmanager
def as_if_on_cpu(model: nn.Module) -> Iterator[None]:
    """Meta parameters claim to be on the CPU, in no memory, so that what a library adds beside them gets values."""
    params = [param for param in model.parameters() if param.is_meta]
    for param in params:
        replace_data(param, torch.zeros((), dtype=param.dtype, device="cpu").expand(param.shape))
    try:
        yield
    finally:
        for param in params:
            replace_data(param, torch.empty(param.shape, dtype=param.dtype, device="meta"))
