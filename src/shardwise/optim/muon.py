"""Muon for hidden matrices, and AdamW for the rest.

Only the orthogonalization needs a whole matrix. So the momentum is sharded like any element-wise state, and just the
update travels to the matrix's owner and back, in bf16.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from shardwise.engine import (
    Item,
    PreparedUpdate,
    ShardedParam,
    ShardedTensor,
    as_sharded,
    join_master,
    master_dtype,
    models_of,
    prepared_updates,
    run_on_owners,
    sharded_param_of,
    sharded_params_in,
    split_master,
)
from shardwise.errors import ShardwiseError
from shardwise.optim.adamw import AdamW, without_hooks
from shardwise.optim.matrices import muon_parameters, orthogonalize
from shardwise.optim.spans import Group
from shardwise.optim.state import elements_of

_SCALES: dict[str, Callable[[int, int], float]] = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
}
_MOMENTUM = "momentum_buffer"
_adamw_step = without_hooks(AdamW.step)


class Muon(AdamW):
    """`torch.optim.Muon` for a model's hidden matrices, and `AdamW` for its embeddings, heads and vectors.

    Each matrix of a stack of experts is orthogonalized by itself. Every parameter group becomes up to two, whose
    `"muon"` is True and False. A group that has that key already stays as it is.

    Args:
        params: The model, or else parameters or groups of `model`.
        adjust_lr_fn: "match_rms_adamw" gives updates the size of AdamW's, so one `lr` suits both. Or "original".
        kwargs: `AdamW`'s other options, such as `betas` and `moment_bits`. They apply to its parameters alone.
    """

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        model: nn.Module | None = None,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str = "match_rms_adamw",
        **kwargs: Any,
    ) -> None:
        if isinstance(params, nn.Module):
            model, params = params, params.parameters()
        if isinstance(params, Tensor | set):
            raise ShardwiseError("Muon takes a model, or a list of parameters or of groups.")
        given: list[Any] = list(params)
        self._model = None if model is None else weakref.ref(model)
        super().__init__([{"params": []}], lr, weight_decay=weight_decay, **kwargs)
        self._step_supports_amp_scaling = False  # A GradScaler then unscales the gradients by itself.
        self.defaults |= {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps}
        self.defaults["adjust_lr_fn"] = adjust_lr_fn
        self.param_groups.clear()
        for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        entries = [given] if isinstance(given, Tensor) else list(given)
        tensors = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
        if "muon" in param_group or not entries:
            kinds = {bool(param_group.get("muon")): entries}
        else:
            matrices = self._matrices()
            pairs = list(zip(entries, tensors, strict=True))
            kinds = {kind: [entry for entry, each in pairs if (each in matrices) == kind] for kind in (True, False)}
        if param_group.get("muon") and (odd := [t for t in tensors if t.ndim < 2 or not t.is_floating_point()]):
            raise ShardwiseError(f"Muon needs real matrices, and got {odd[0].dtype} {list(odd[0].shape)}.")
        for kind, members in kinds.items():
            if kind:
                _check_options(self.defaults | param_group)
            if members or not entries:
                super().add_param_group(param_group | {"params": members, "muon": kind})

    def _matrices(self) -> set[Tensor]:
        if (model := (reference := getattr(self, "_model", None)) and reference()) is None:
            raise ShardwiseError(
                "Muon needs the model, to tell hidden matrices from embeddings and heads. Call Muon(model), or "
                'Muon(params, model=model), or give each group "muon": True or False.'
            )
        return muon_parameters(model)

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups if not group["muon"] for parameter in group["params"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_matrices()
        groups, self.param_groups = self.param_groups, [group for group in self.param_groups if not group["muon"]]
        try:
            _adamw_step(self)
        finally:
            self.param_groups = groups
        return loss

    @torch.compiler.disable
    @torch.no_grad()
    def _step_matrices(self) -> None:
        work, prepared = _Orthogonalization(self), prepared_updates.get(self)
        for parameter, matrix in work.matrices.items():
            matrix.begin_step()
            if not isinstance(parameter, ShardedTensor):
                stack = matrix.direction(slice(None)).view(-1, *parameter.shape[-2:])
                results = [orthogonalize(each.clone(), matrix.group["ns_steps"]) for each in stack]
                matrix.update(slice(None), torch.stack(results).view(-1))
            elif prepared is not None:
                matrix.update(slice(None), prepared.results[parameter])
        if prepared is None:
            work.run()

    @torch.no_grad()
    def prepare_update(self) -> PreparedUpdate:
        """For `Elastic`: orthogonalize now, so that the step itself needs no other rank."""
        prepared = PreparedUpdate()
        work = _Orthogonalization(self, prepared.results)
        for param in sharded_params_in(work.matrices):
            prepared.results[param.parameter] = torch.empty_like(param.values, dtype=torch.bfloat16)
        work.run()
        return prepared


def _check_options(group: Group) -> None:
    if group["adjust_lr_fn"] not in _SCALES:
        raise ShardwiseError(f"adjust_lr_fn is {' or '.join(map(repr, _SCALES))}, not {group['adjust_lr_fn']!r}.")
    if not (0 <= group["momentum"] < 1 and type(group["ns_steps"]) is int and group["ns_steps"] > 0):
        raise ShardwiseError("Muon's momentum is at least 0 and below 1, and its ns_steps a whole number above 0.")
    if group["capturable"] or group["differentiable"]:
        raise ShardwiseError("Muon cannot be capturable or differentiable. Leave that option out.")


class _Matrix:
    """This rank's elements of one parameter. Methods take a region of them."""

    def __init__(self, optimizer: Muon, group: Group, parameter: Tensor) -> None:
        self.group, self._parameter, self._states = group, parameter, optimizer.state
        self._param: ShardedParam | None = sharded_param_of(parameter)
        self._weight, self._grad = elements_of(parameter), elements_of(_gradient(parameter))
        self._dtype = master_dtype(self._weight.dtype) if self._param else self._weight.dtype
        self._scale: Tensor | None = getattr(optimizer, "grad_scale", None)

    def begin_step(self) -> None:
        if _MOMENTUM not in (state := self._states[self._parameter]):
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")  # torch's Adam expects one in a load.
            state[_MOMENTUM] = as_sharded(torch.zeros_like(self._weight, dtype=self._dtype), self._parameter)
        elif not state[_MOMENTUM].is_contiguous():
            state[_MOMENTUM] = state[_MOMENTUM].contiguous()
        state["step"] += 1

    def direction(self, region: slice) -> Tensor:
        """What is to be orthogonalized. It changes no state, as the step may yet be given up."""
        grad, decay = self._unscaled_grad(region), self.group["momentum"]
        old = self._states.get(self._parameter, {}).get(_MOMENTUM)
        momentum = (torch.zeros_like(grad) if old is None else elements_of(old)[region]).lerp(grad, 1 - decay)
        return (grad.lerp(momentum, decay) if self.group["nesterov"] else momentum).bfloat16()

    def update(self, region: slice, orthogonal: Tensor) -> None:
        group, weight, parameter = self.group, self._weight[region], self._parameter
        elements_of(self._states[parameter][_MOMENTUM])[region].lerp_(
            self._unscaled_grad(region), 1 - group["momentum"]
        )
        residual = None if self._param is None or self._param.residual is None else self._param.residual[region]
        master, lr = weight if residual is None else join_master(weight, residual), float(group["lr"])
        master.mul_(1 - lr * group["weight_decay"])
        master.add_(orthogonal.to(master.device), alpha=-lr * _SCALES[group["adjust_lr_fn"]](*parameter.shape[-2:]))
        if residual is not None:
            split_master(master, weight, residual)
        elif not parameter.is_contiguous():  # Then `weight` is a copy.
            parameter.copy_(weight.view(parameter.shape))

    def _unscaled_grad(self, region: slice) -> Tensor:
        grad = self._grad[region].to(self._dtype)
        return grad if self._scale is None else grad / self._scale.to(grad.device).reshape(())


class _Orthogonalization:
    """The work that `run_on_owners` does for a step. With `results`, they are put there and not applied."""

    def __init__(self, optimizer: Muon, results: dict[Tensor, Tensor] | None = None) -> None:
        self._results = results
        groups = () if getattr(optimizer, "found_inf", None) else optimizer.param_groups
        self.matrices = {
            parameter: _Matrix(optimizer, group, parameter)
            for group in groups
            for parameter in (group["params"] if group["muon"] else ())
            if _gradient(parameter) is not None and parameter.numel()
        }

    def run(self) -> None:
        params = sharded_params_in(self.matrices)
        for model in models_of(params):
            run_on_owners(model, [item for param in params if param.context is model for item in _items(param)], self)

    def dtypes(self, item: Item) -> Sequence[torch.dtype]:
        return (torch.bfloat16,)

    def inputs(self, item: Item) -> Sequence[Tensor]:
        return (self.matrices[item.param.parameter].direction(item.region),)

    def compute(self, batch: dict[Item, list[Tensor]]) -> None:
        try:
            for item, (whole,) in batch.items():
                matrix = whole.view(item.param.shape[-2:])
                matrix.copy_(orthogonalize(matrix, self.matrices[item.param.parameter].group["ns_steps"]))
        except Exception:  # The other ranks apply what comes back before they learn of the failure.
            torch._foreach_zero_([whole for (whole,) in batch.values()])
            raise

    def deliver(self, item: Item, result: Tensor) -> None:
        if self._results is None:
            self.matrices[item.param.parameter].update(item.region, result)
        else:
            self._results[item.param.parameter][item.region].copy_(result)


def _items(param: ShardedParam) -> Iterator[Item]:
    rows, columns = param.shape[-2:]
    short, long = sorted((rows, columns))
    cost = short * short * (5 * long + 2 * short)  # An iteration's three products, of which two are symmetric.
    for start in range(0, param.shape.numel(), rows * columns):
        yield Item.of(param, cost, start, start + rows * columns)


def _gradient(parameter: Tensor) -> Any:
    return param.grad if (param := sharded_param_of(parameter)) else parameter.grad
