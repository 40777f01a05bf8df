"""The optimizer that ZeRO wraps, in the terms of `torch.optim`. It sees each group as one flat parameter."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from shardwise.checkpoint.formats.deepspeed.archive import Archive
from shardwise.checkpoint.formats.deepspeed.pickles import SavedTensor, unknown_in
from shardwise.checkpoint.schema.contents import OptimizerData

# The files do not name the optimizer's class. The first of these options that its groups have tells it.
_KINDS = {
    "max_coeff": "Lamb",
    "momentum_decay": "NAdam",
    "amsgrad": "Adam",
    "bias_correction": "Adam",
    "nesterov": "SGD",
    "lr_decay": "Adagrad",
    "centered": "RMSprop",
}
# Failing that, its state does.
_KINDS_BY_STATE: dict[tuple[str, ...], str] = {("exp_avg",): "Lion", ("exp_avg_sq",): "DeepSpeedCPUAdagrad"}


@dataclass
class SavedOptimizer:
    """The optimizer in one rank's file."""

    param_groups: list[dict[str, Any]] = field(default_factory=list)
    """With `"params"` the numbers of flat groups. An elastic checkpoint has none."""
    moments: list[dict[str, SavedTensor]] = field(default_factory=list)
    """By flat group, the state that is per element."""
    scalars: list[dict[str, Any]] = field(default_factory=list)
    """By flat group, the rest."""
    fault: str | None = None
    """Why it cannot be split by parameter, in which case the lists are empty."""

    def steps(self) -> list[float]:
        return [float(own["step"]) for own in self.scalars if "step" in own]

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.param_groups if group.get("lr") is not None]


def saved_optimizer(archive: Archive, lengths: list[int]) -> SavedOptimizer:
    """`lengths` are those of the partitions."""
    outer = archive.tree["optimizer_state_dict"]
    inner = outer.get("base_optimizer_state", outer.get("optimizer_state_dict"))
    if unknown := unknown_in(inner):
        return SavedOptimizer(fault=f"it needs {unknown}")
    if is_elastic := isinstance(inner, list):
        inner = {"state": dict(enumerate(inner)), "param_groups": []}
    found = SavedOptimizer(archive.with_tensors(inner["param_groups"]))
    if any(group.get("use_muon") for group in found.param_groups):
        return SavedOptimizer(fault="it is DeepSpeed's Muon")
    if not all(group.get("bias_correction", True) for group in found.param_groups):
        return SavedOptimizer(fault="it has bias_correction=False, which torch's Adam lacks")
    numbers = [number for group in found.param_groups for number in group["params"]]
    if not (is_elastic or numbers == list(range(len(lengths)))) or inner["state"].keys() - range(len(lengths)):
        return SavedOptimizer(fault="its parameters are not ZeRO's partitions")
    # Apex's optimizers count steps by group. DeepSpeed's FusedAdam has a count there too, but never raises it.
    steps = {number: group.get("step") for group in found.param_groups for number in group["params"]}
    for number, length in enumerate(lengths):
        state = inner["state"].get(number, {})
        moments = {key: value for key, value in state.items() if isinstance(value, SavedTensor) and value.shape}
        for key, saved in moments.items():
            if not (saved.dtype.is_floating_point and (saved.shape == (length,) or is_elastic)):
                return SavedOptimizer(fault=f"its {key} is not one float for each element, as in an 8-bit optimizer")
        scalars = archive.with_tensors({key: value for key, value in state.items() if key not in moments})
        step = scalars.get("step", steps.get(number, outer.get("base_optimizer_state_step")))
        if state and step is not None:
            scalars["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
        found.moments.append(moments)
        found.scalars.append(scalars)
    if any(found.moments) and not all(own for own, length in zip(found.moments, lengths, strict=True) if length):
        return SavedOptimizer(
            fault="DeepSpeed saved it for only some parameters, as old releases do with offload ratio"
        )
    return found


def optimizer_data(saved: SavedOptimizer, names: list[list[str]], config: Any, source: str) -> OptimizerData:
    """`names` are the parameters of each flat group, and `config` is DeepSpeed's."""
    state_keys = tuple(dict.fromkeys(key for own in saved.moments for key in own))
    first = saved.param_groups[0] if saved.param_groups else {}
    kind = next((kind for option, kind in _KINDS.items() if option in first), _KINDS_BY_STATE.get(state_keys))
    groups = []
    for group in saved.param_groups:
        options = {key: value for key, value in group.items() if key not in ("step", "bias_correction")}
        options["params"] = [name for number in group["params"] for name in names[number]]
        if isinstance(options.get("betas"), list):  # From a JSON config.
            options["betas"] = tuple(options["betas"])
        if kind == "Adam" and state_keys:  # DeepSpeedCPUAdam takes this option and ignores it.
            options["amsgrad"] = "max_exp_avg_sq" in state_keys
        groups.append(options)
    if kind == "Adam":
        _note_decay(groups, config, source)
    if not groups:
        warnings.warn(
            f"{source} was saved with elastic_checkpoint, which leaves out the optimizer's options. Those that you "
            "built it with stay, so set the learning rate that the run had reached.",
            stacklevel=2,
        )
        groups = [{"params": [name for own in names for name in own]}]
    # Each parameter has its own copy of a count, as an optimizer raises it in place.
    scalars = {
        name: {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in state.items()}
        for own, state in zip(names, saved.scalars, strict=True)
        for name in own
    }
    return OptimizerData(groups, scalars, kind)


def _note_decay(groups: list[dict[str, Any]], config: Any, source: str) -> None:
    """DeepSpeed's Adams keep `adam_w_mode` outside their groups, and many releases take it out of the saved config."""
    section = config.get("optimizer") if isinstance(config, dict) else None
    kind, options = (section.get("type"), section.get("params")) if isinstance(section, dict) else (None, None)
    mode = True if str(kind).lower() == "adamw" else options.get("adam_w_mode") if isinstance(options, dict) else None
    open_groups = [group for group in groups if "decoupled_weight_decay" not in group and group.get("weight_decay")]
    if mode is not None:
        for group in open_groups:
            group["decoupled_weight_decay"] = bool(mode)
    elif open_groups:
        warnings.warn(
            f"{source} does not say whether its Adam decoupled weight decay, so your optimizer's way stays. Use AdamW "
            'for DeepSpeed\'s "Adam", FusedAdam and DeepSpeedCPUAdam, unless you turned adam_w_mode off.',
            stacklevel=2,
        )
