"""AdamW."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from inspect import unwrap
from itertools import chain
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT, StateDict

from shardwise.engine import ShardedTensor, by_saved_id, joined_state, read_full, sharded_param_of
from shardwise.errors import ShardwiseError
from shardwise.optim.coded_state import CODED, Share, convert
from shardwise.optim.eight_bit import check_options, step_group
from shardwise.optim.spans import Group, Span, torch_adamw
from shardwise.optim.staging import updating_on_host
from shardwise.optim.state import (
    MOMENTS,
    MomentPlacement,
    Split,
    gradient_of,
    is_narrow,
    local_tensors,
    needing_placement,
    plan_placements,
    segments_of,
)
from shardwise.optim.update import update


def without_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """Making an optimizer wraps its class's `step` in the hooks, so `super().step()` might fire them a second time."""
    return unwrap(step, stop=lambda inner: not getattr(inner, "hooked", False))


_torch_step = without_hooks(torch.optim.AdamW.step)


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, fused unless you choose otherwise. It may span models, or have nothing to train.

    It also updates models with `Precision(residual=True)` or `Precision(grad=torch.bfloat16)`.

    As with torch's fused AdamW, if its attribute `grad_scale` is an fp32 tensor of one element, then the update divides
    the gradients by that as it reads them. Afterwards they may hold either value.

    Args:
        offload_state: The share of this rank's moments, from 0 to 1, that lives on the host and is updated there.
        moment_bits: With 8, a tensor of 4,096 elements or more keeps each moment in a byte, and a scale for each 64.
            Weights and state are then the same bytes at any number of ranks, given the same gradients.
    """

    handles_narrow_state = True
    moment_bits = 32
    grad_scale: Tensor | None
    found_inf: Tensor | None

    def __init__(
        self, params: ParamsT, *args: Any, offload_state: float = 0.0, moment_bits: int = 32, **kwargs: Any
    ) -> None:
        if not (isinstance(offload_state, Real) and 0 <= offload_state <= 1):
            raise ShardwiseError(f"offload_state is a share of the state, from 0.0 to 1.0, not {offload_state!r}.")
        if moment_bits not in (8, 32):
            raise ShardwiseError(f"moment_bits is 8 or 32, not {moment_bits!r}.")
        if moment_bits == 8 and offload_state:
            raise ShardwiseError(
                "offload_state cannot be used with moment_bits=8. Leave out one or the other. "
                "shard(offload=True) keeps 8-bit moments on the host."
            )
        groups: Any = params if isinstance(params, Tensor | set) else list(params) or [{"params": []}]
        chosen = any(kwargs.get(name) is not None for name in ("foreach", "fused")) or kwargs.get("differentiable")
        self._chooses_kernel: bool = not chosen
        self.host_share: float = float(offload_state)
        self.moment_bits = moment_bits
        super().__init__(groups, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        own = ("_chooses_kernel", "host_share", "moment_bits")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy of a sharded model is a plain one, so its optimizer's state must be whole too."""
        super().__setstate__(state)
        for parameter, own in self.state.items():
            if isinstance(parameter, Tensor) and not isinstance(parameter, ShardedTensor):
                own.update(
                    {
                        name: read_full(each).to(parameter.device)
                        for name, each in own.items()
                        if isinstance(each, ShardedTensor)
                    }
                )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and "offload_state" in param_group:
            raise ShardwiseError("offload_state is a share of all the state. Pass it to AdamW, and not in a group.")
        if isinstance(param_group, dict) and "moment_bits" in param_group:
            raise ShardwiseError("moment_bits holds for all the state. Pass it to AdamW, and not in a group.")
        if isinstance(param_group, dict) and self.moment_bits == 8:
            check_options(self.defaults | param_group)
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        is_open = self._chooses_kernel and group["foreach"] is None and group["fused"] is None
        if is_open and all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in group["params"]):
            group["fused"] = True

    @torch.compiler.disable
    def placements(self) -> dict[Tensor, MomentPlacement]:
        """Where moments belong, for each parameter whose state may not be as torch would make it."""
        params = needing_placement(self._parameters(), self.host_share)
        placements = plan_placements((p for p in params if self.state.get(p) or _is_trained(p)), self.host_share)
        # A moment that was split before `shard(offload=True)` must be joined again.
        split = [
            p for p, state in self.state.items() if isinstance(state, dict) and type(state.get("exp_avg")) is Split
        ]
        return {parameter: MomentPlacement(parameter) for parameter in split} | placements

    def _parameters(self) -> Iterator[Tensor]:
        return chain.from_iterable(group["params"] for group in self.param_groups)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.convert_moments()
        if self.moment_bits == 8:
            self._step_in_8_bits()
        elif (placements := self.placements()) or self._has_own_fused_step():
            self._step(placements)
        elif getattr(self, "grad_scale", None) is not None:
            raise ShardwiseError("grad_scale needs AdamW's fused kernel. Leave out foreach= and fused=False.")
        else:
            _torch_step(self)
        return loss

    @torch.compiler.disable
    @torch.no_grad()
    def convert_moments(self) -> None:
        """Bring state that was loaded from an optimizer with other `moment_bits` into this one's form."""
        other_form = MOMENTS[0] if self.moment_bits == 8 else CODED[0]  # This runs at every step, so it is kept cheap.
        for parameter, state in self.state.items():
            if type(state) is dict and other_form in state:
                convert(parameter, state, self.moment_bits)

    @torch.compiler.disable
    @torch.no_grad()
    def _step_in_8_bits(self) -> None:
        for group in self.param_groups:
            check_options(group)  # A load may have changed them.
        scale, found_inf = (getattr(self, name, None) for name in ("grad_scale", "found_inf"))
        # Whoever uses a GradScaler may read the gradients after the step, and must find them unscaled.
        scale_first, scale_within = (None, scale) if found_inf is None else (scale, None)
        for group in () if found_inf else self.param_groups:
            step_group(group | {"grad_scale": scale_within}, self.state, scale_first)

    @torch.compiler.disable
    def _has_own_fused_step(self) -> bool:
        is_scaled = getattr(self, "grad_scale", None) is not None
        is_fused = all(group["fused"] for group in self.param_groups)
        return is_fused and (is_scaled or any(map(sharded_param_of, self._parameters())))

    @torch.compiler.disable
    @torch.no_grad()
    def _step(self, placements: dict[Tensor, MomentPlacement]) -> None:
        self._put_state(placements)
        # A GradScaler leaves these two to an optimizer that was made with `fused=True`.
        scaling: dict[str, Any] = {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}
        own = {
            parameter: placement
            for parameter, placement in placements.items()
            if placement.on_host or is_narrow(parameter)
        }
        for group in self.param_groups if own else ():
            _check_options(group, [own[parameter] for parameter in group["params"] if parameter in own])
        updates_own = bool(own) and not scaling["found_inf"]

        # Whoever uses a GradScaler may read the gradients after the step, and must find them unscaled.
        folds = scaling["found_inf"] is None and all(group["fused"] for group in self.param_groups)
        scale_first, scale_within = (None, scaling["grad_scale"]) if folds else (scaling["grad_scale"], None)
        groups = [group | {"grad_scale": scale_within} for group in self.param_groups]
        beside: list[list[Span]] = [[] for _ in groups]
        away: dict[torch.device, list[tuple[Span, Group]]] = defaultdict(list)
        steps = []
        for group, spans in zip(groups, beside, strict=True) if updates_own else ():
            for placement in (own[parameter] for parameter in group["params"] if parameter in own):
                if (grad := gradient_of(placement.parameter, placement.weight.device, scale_first)) is not None:
                    state = self._state_for(placement, group)
                    steps.append(state["step"])
                    for span, is_away in _spans(placement, grad, state, group):
                        if is_away:
                            away[placement.weight.device].append((span, group))
                        else:
                            spans.append(span)

        with ExitStack() as host:
            for device, work in away.items():
                host.enter_context(updating_on_host(work, device))
            for group, spans in zip(groups, beside, strict=True):
                update(spans, group)
                ordinary = (
                    [parameter for parameter in group["params"] if parameter not in own] if own else group["params"]
                )
                self._update_with_torch(ordinary, group | scaling)
        if steps:
            torch._foreach_add_(steps, 1)

    def _update_with_torch(self, params: list[Tensor], group: Group) -> None:
        """The fused kernel gets this rank's plain tensors, as dispatching each sharded one costs more than its update.

        The engine's hooks on the step have waited for the gradients, and will count a version for each weight.
        """
        rows, others = [], []
        names = _moment_names(group)
        for parameter in params:
            param, state = sharded_param_of(parameter), self.state.get(parameter)
            if not (param and state and group["fused"]):
                others.append(parameter)
            elif param.grad is not None:
                if tensors := local_tensors(param, [param.grad, *map(state.get, names)]):
                    rows.append((param.values, *tensors, state["step"]))
                else:
                    others.append(parameter)
        if rows:
            *columns, steps = map(list, zip(*rows, strict=True))
            torch_adamw(group, [*columns, steps] if group["amsgrad"] else [*columns, [], steps])
        if others:
            lists: list[list[Tensor]] = [[] for _ in range(6)]
            torch_adamw(group, lists, has_complex=self._init_group(group | {"params": others}, *lists))

    def _put_state(self, placements: dict[Tensor, MomentPlacement]) -> None:
        """State may be from before `shard`, or from when other parameters were being trained."""
        for parameter, placement in placements.items():
            state = self.state.get(parameter, {})
            state.update({name: placement.put(state[name]) for name in MOMENTS if name in state})

    def _state_for(self, placement: MomentPlacement, group: Group) -> dict[str, Any]:
        state = self.state[placement.parameter]
        if not state:
            moments = {name: placement.zeros() for name in _moment_names(group)}
            state.update(step=torch.zeros((), dtype=torch.float32, device="cpu"), **moments)
        if group["fused"] or group["capturable"]:
            state["step"] = state["step"].to(placement.weight.device, torch.float32)
        return state

    def state_dict(self) -> StateDict:
        """As torch's. A moment that is partly on the host is given as one copy there."""
        with self.register_state_dict_post_hook(_join_moments, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """As torch's, which would give every moment the dtype and device of its weight."""
        with (
            self.register_load_state_dict_pre_hook(self._place_saved_moments),
            self.register_load_state_dict_post_hook(_unwrap_moments, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _place_saved_moments(self, _: Optimizer, saved: StateDict) -> StateDict | None:
        if [len(g["params"]) for g in saved["param_groups"]] != [len(g["params"]) for g in self.param_groups]:
            return None  # torch says what is wrong.
        params, states = by_saved_id(self, saved), dict(saved["state"])
        for group in saved["param_groups"] if self.moment_bits == 8 else ():
            check_options(group)
        for key in [key for key in states if key in params]:
            states[key] = state = dict(states[key])
            convert(params[key], state, self.moment_bits)
            state.update({name: _Placed(Share(params[key]).put(name, state[name])) for name in CODED if name in state})
        used = (p for key, p in params.items() if states.get(key) or _is_trained(p))
        placements = plan_placements(needing_placement(used, self.host_share), self.host_share)
        for key, state in states.items():
            if key in params and (placement := placements.get(params[key])):
                states[key] = state | {name: _Placed(placement.put(state[name])) for name in MOMENTS if name in state}
        return saved | {"state": states}


@dataclass(frozen=True)
class _Placed:
    """Hides a moment from the casts of `Optimizer.load_state_dict`."""

    moment: Tensor | Split


def _unwrap_moments(optimizer: Optimizer) -> None:
    for state in optimizer.state.values():
        if isinstance(state, dict):
            state.update({name: value.moment for name, value in state.items() if isinstance(value, _Placed)})


def _join_moments(optimizer: Optimizer, saved: StateDict) -> None:
    for key, parameter in by_saved_id(optimizer, saved).items():
        for name, value in saved["state"].get(key, {}).items():
            if isinstance(value, Split):
                whole, placement = value.joined(), MomentPlacement(parameter)
                is_from_before_shard = placement.param is not None and whole.numel() != placement.numel
                moment = (
                    whole.view(placement.param.shape)
                    if placement.param and is_from_before_shard
                    else joined_state(optimizer, parameter, name, whole)
                )
                saved["state"][key] = saved["state"][key] | {name: moment}


def _is_trained(parameter: Tensor) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        return parameter.requires_grad


def _moment_names(group: Group) -> tuple[str, ...]:
    return MOMENTS if group["amsgrad"] else MOMENTS[:2]


def _check_options(group: Group, placements: list[MomentPlacement]) -> None:
    if placements and group["differentiable"]:
        raise ShardwiseError(
            "AdamW(differentiable=True) cannot be used with offload_state, residual masters or bf16 gradients. "
            "Leave out one or the other."
        )
    if group["capturable"] and any(placement.on_host for placement in placements):
        raise ShardwiseError("A CUDA graph cannot hold the host's updates. Leave out capturable or offload_state.")


def _spans(
    placement: MomentPlacement, grad: Tensor, state: dict[str, Any], group: Group
) -> Iterator[tuple[Span, bool]]:
    """One for each segment of the moments, with whether that is away from the weight."""
    residual = placement.param.residual if placement.param else None
    whole = Span(placement.weight, residual, grad, (), state["step"], 0, placement.numel)
    start = 0
    for moments in zip(*(segments_of(state[name]) for name in _moment_names(group)), strict=True):
        stop = start + moments[0].numel()
        yield whole.part(start, stop)._replace(moments=moments), start < placement.on_host
        start = stop
