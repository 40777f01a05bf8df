"""Where AdamW's moments live: beside their parameter, on the host, or for one parameter partly in each."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm import host_empty
from shardwise.engine import ShardedParam, ShardedTensor, as_sharded, master_dtype, own_part, sharded_param_of
from shardwise.errors import ShardwiseError

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class Split(NamedTuple):
    """A moment whose first elements are on the host, and the rest on the device. Both are plain and 1-D."""

    host: Tensor
    device: Tensor

    def segments(self) -> tuple[Tensor, ...]:
        return tuple(self)

    def joined(self) -> Tensor:
        """A copy on the host."""
        return torch.cat([self.host.cpu(), self.device.cpu()])


def elements_of(tensor: Tensor) -> Tensor:
    """This rank's, plain and 1-D. For a weight with a residual, they are the high halves."""
    return tensor._local.detach() if isinstance(tensor, ShardedTensor) else tensor.detach().reshape(-1)


def segments_of(moment: Tensor | Split) -> tuple[Tensor, ...]:
    """This rank's elements, in order, as plain 1-D tensors."""
    return moment.segments() if isinstance(moment, Split) else (own_part(moment).reshape(-1),)


def local_tensors(param: ShardedParam, tensors: list[Any]) -> list[Tensor] | None:
    """This rank's elements of each, or None unless all are sharded as `param` is."""
    spec, found = param.spec, []
    for tensor in tensors:
        if type(tensor) is not ShardedTensor or not (tensor._spec is spec or tensor._spec.key == spec.key):
            return None
        found.append(tensor._local)
    return found


class MomentPlacement:
    """The form that each moment of one parameter must have."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter, self.param = parameter, sharded_param_of(parameter)
        self.weight = self.param.values.detach() if self.param else parameter.detach().view(-1)
        self.numel = self.weight.numel()
        self.dtype = master_dtype(self.weight.dtype) if self.param else parameter.dtype
        self.on_host = 0
        """How many of the first elements are updated away from the weight."""

    def empty(self) -> Tensor | Split:
        device, on_device = self.weight.device, self.numel - self.on_host
        if not self.on_host:
            return as_sharded(torch.empty(on_device, dtype=self.dtype, device=device), self.parameter)
        host = host_empty(self.on_host, self.dtype, device)
        if not on_device:
            return as_sharded(host, self.parameter)
        return Split(host, torch.empty(on_device, dtype=self.dtype, device=device))

    def zeros(self) -> Tensor | Split:
        moment = self.empty()
        for segment in segments_of(moment):
            segment.zero_()
        return moment

    def fits(self, moment: Any) -> bool:
        if isinstance(moment, Split):
            host, device = moment
        elif isinstance(moment, Tensor) and self._lines_up(moment) and own_part(moment).is_contiguous():
            (values,) = segments_of(moment)
            host, device = (values, None) if self.on_host else (None, values)  # type: ignore[assignment]
        else:
            return False
        sizes = [0 if part is None else part.numel() for part in (host, device)]
        return (
            sizes == [self.on_host, self.numel - self.on_host]
            and (host is None or (host.dtype == self.dtype and host.is_cpu))
            and (device is None or (device.dtype, device.device) == (self.dtype, self.weight.device))
        )

    def put(self, moment: Tensor | Split) -> Tensor | Split:
        """`moment` if it fits, or else a copy that does. It may be full, from before `shard` or from a plain model."""
        if self.fits(moment):
            return moment
        values, param = moment.joined() if isinstance(moment, Split) else own_part(moment).reshape(-1), self.param
        if param and not isinstance(moment, ShardedTensor) and values.numel() == param.shape.numel():
            values = values[param.start : param.stop]
        if values.numel() != self.numel or (isinstance(moment, ShardedTensor) and not self._lines_up(moment)):
            name = param.name if param else f"a parameter of shape {list(self.parameter.shape)}"
            raise ShardwiseError(
                f"The optimizer's state for {name} is of another shape, or was sharded differently. Make a new "
                "optimizer. To carry state from one layout to another, use shardwise.save and shardwise.load."
            )
        placed = self.empty()
        segments = segments_of(placed)
        for segment, part in zip(segments, values.split([each.numel() for each in segments]), strict=True):
            segment.copy_(part)
        return placed

    def _lines_up(self, moment: Tensor) -> bool:
        if isinstance(moment, ShardedTensor):
            return self.param is not None and moment._spec.key == self.param.spec.key
        return self.param is None


def gradient_of(parameter: Tensor, device: torch.device, scale: Tensor | None) -> Tensor | None:
    """As a plain 1-D tensor. With a `scale`, the gradient itself is divided by that."""
    param = sharded_param_of(parameter)
    grad = param.grad if param else parameter.grad
    if grad is None:
        return None
    grad = own_part(grad).detach()
    if grad.is_sparse:
        raise ShardwiseError("AdamW cannot use sparse gradients. Make the embedding with sparse=False.")
    if scale is not None:
        grad.div_(scale.to(grad.device))
    return grad.to(device).contiguous().view(-1)


def is_narrow(parameter: Tensor) -> bool:
    """Whether its weight or gradient has fewer bits than its master, so that torch's kernels cannot update it."""
    param = sharded_param_of(parameter)
    return param is not None and (param.residual is not None or param.flat.grad_dtype != param.flat.master_dtype)


def needing_placement(params: Iterable[Tensor], host_share: float) -> Iterator[Tensor]:
    """Those whose state is not left to torch. This runs at every step, so each flat is asked only once."""
    answers: dict[object, bool] = {}
    for parameter in params:
        param = sharded_param_of(parameter)
        if param and param.flat not in answers:
            answers[param.flat] = _needs_placement(parameter, host_share)
        if answers[param.flat] if param else _needs_placement(parameter, host_share):
            yield parameter


def plan_placements(params: Iterable[Tensor], host_share: float) -> dict[Tensor, MomentPlacement]:
    """For parameters from `needing_placement`. The host takes the first elements."""
    placements = {parameter: MomentPlacement(parameter) for parameter in params}
    movable = [placement for parameter, placement in placements.items() if _can_offload(parameter)]
    left = round(host_share * sum(placement.numel for placement in movable))
    for placement in movable:
        placement.on_host = min(left, placement.numel)
        left -= placement.on_host
    return placements


def _needs_placement(parameter: Tensor, host_share: float) -> bool:
    param = sharded_param_of(parameter)
    # A frozen 16-bit weight has no master yet, and gets one when it is unfrozen.
    awaits_master = param is not None and master_dtype(param.flat.master_dtype) != param.flat.master_dtype
    return awaits_master or is_narrow(parameter) or (host_share > 0 and _can_offload(parameter))


def _can_offload(parameter: Tensor) -> bool:
    if param := sharded_param_of(parameter):
        return param.values.is_floating_point() and not param.context.on_host and not param.context.ended
    return parameter.is_floating_point() and type(parameter.data) is Tensor and parameter.is_contiguous()
