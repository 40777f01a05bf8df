"""LoRA merged into the weights, for an export or an inference engine, or alone as an adapter.

PEFT does the naming and the arithmetic of every variant. But its merge takes three fp32 copies of a weight, which may
be more than a unit. So plain LoRA on a linear layer is merged by `LinearMerge`, which works in blocks.
"""

import warnings
from collections.abc import Collection
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, PeftType, get_peft_model_state_dict
from peft.tuners.lora import Linear
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import nn

from shardwise.checkpoint.exporting.linear_merge import LinearMerge, widened
from shardwise.checkpoint.exporting.rules import Outline, Rule, Tensors, rename, stand_in
from shardwise.errors import CheckpointError

# Where a PeftModel keeps the user's model, and so how an adapter's keys begin.
_BASE_MODEL = "base_model.model."


def merged(
    outline: Outline, dtype: torch.dtype | None = None, uncast: Collection[str] = ()
) -> tuple[Outline, list[Rule]]:
    """The model as it was before PEFT wrapped it, and the rules that fold the active adapters into its weights.

    Each layer is merged into a copy of its own weight. So LoRA on one side of a tied embedding and head unties them,
    and the export computes what the trained model does; `merge_and_unload` would change the other side as well.

    By default a merged weight is at least fp32, and equals PEFT's to the bit. With `dtype`, plain LoRA saves memory: it
    is merged a block of rows at a time, and rounded to `dtype`, or to fp32 if its weight is in `uncast`.
    """
    for module in outline.module.modules():
        _require_lora(module.peft_config if isinstance(module, PeftModel) else vars(module).get("peft_config", {}))
    tensors: Tensors = {}
    rules: list[Rule] = []

    def under(prefix: str) -> Tensors:
        return {name: tensor for name, tensor in outline.tensors.items() if name.startswith(prefix)}

    def visit(module: Any, source: str, target: str) -> nn.Module:
        if isinstance(module, PeftModel):
            return visit(module.get_base_model(), source + _BASE_MODEL, target)
        if isinstance(module, ModulesToSaveWrapper):
            copies = [f"modules_to_save.{name}" for name in module.active_adapters if name in module.modules_to_save]
            chosen = copies[0] if copies else "original_module"
            return visit(module.get_submodule(chosen), f"{source}{chosen}.", target)
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            sources = under(source)
            layer = _merge_layer(module, source, sources)
            tensors.update(layer.state_dict(prefix=target))
            if _is_plain_linear(module):
                own = torch.float32 if dtype and f"{source}base_layer.weight" in uncast else dtype
                rules.extend(_linear_rules(module, source, target, own))
            else:
                rules.append(Rule(tuple(sources), partial(_merge_by_peft, module, source, target)))
            return layer
        for key in (*module._parameters, *module._buffers):
            if source + key in outline.tensors:
                tensors[target + key] = outline.tensors[source + key]
                rules.append(rename(source + key, target + key))
        for key, child in module._modules.items():
            if child is not None:
                module._modules[key] = visit(child, f"{source}{key}.", f"{target}{key}.")
        return module

    base = visit(stand_in(outline.module, outline.tensors), "", "")
    if lost := outline.tensors.keys() - _reachable_keys(outline.module):
        raise CheckpointError(f"Cannot merge LoRA: a state dict hook renames {min(lost)!r}. Pass lora='adapter'.")
    return Outline(base, tensors), rules


def _reachable_keys(module: nn.Module) -> set[str]:
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {name for name, _ in named}


def _merge_layer(layer: nn.Module, prefix: str, tensors: Tensors) -> nn.Module:
    twin: Any = stand_in(layer, tensors, prefix)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(already merged|Already following adapters)")
            if hasattr(type(twin), "unload_and_optionally_merge_module"):
                return twin.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            twin.merge()
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"PEFT cannot merge {prefix.rstrip('.')} ({error}). Pass lora='adapter'.") from error
    return twin.get_base_layer()


def _merge_by_peft(layer: nn.Module, source: str, target: str, tensors: Tensors) -> Tensors:
    copies = {name: tensor.to(widened(tensor.dtype), copy=True) for name, tensor in tensors.items()}
    return _merge_layer(layer, source, copies).state_dict(prefix=target)  # PEFT merges in place, hence the copies.


def _is_plain_linear(layer: Any) -> bool:
    if type(layer) is not Linear or layer.lora_variant or any(layer.lora_bias.values()):
        return False
    return "weight" in layer.base_layer._parameters and not layer.merged


def _linear_rules(layer: Any, source: str, target: str, dtype: torch.dtype | None) -> list[Rule]:
    base = f"{source}base_layer."
    active = [name for name in layer.active_adapters if name in layer.lora_A]
    terms = [(f"{source}lora_B.{name}.weight", f"{source}lora_A.{name}.weight", layer.scaling[name]) for name in active]
    merge = LinearMerge(f"{base}weight", tuple(terms), layer.fan_in_fan_out, f"{target}weight", dtype)
    others = [rename(base + key, target + key) for key in layer.base_layer.state_dict() if key != "weight"]
    return [Rule(merge.sources, merge), *others]


def adapter(outline: Outline) -> tuple[Outline, list[Rule]]:
    """What `PeftModel.save_pretrained` writes of the active adapter."""
    model = outline.module
    tensors, names = outline.distinct_tensors()
    prefix = "" if isinstance(model, PeftModel) else _BASE_MODEL
    kept = get_peft_model_state_dict(model, state_dict=dict(tensors), adapter_name=_active_adapter(model))
    rules = [rename(names[id(tensor)], prefix + key) for key, tensor in kept.items()]
    return Outline(model, {prefix + key: tensor for key, tensor in kept.items()}), rules


def write_adapter_config(folder: Path, model: Any) -> None:
    config = deepcopy(model.peft_config[_active_adapter(model)])
    config.inference_mode = True
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    # With no task to go by, AutoPeftModel finds the base model's class here.
    base_class = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=base_class if config.task_type is None else None)


def _active_adapter(model: Any) -> str:
    if not hasattr(model, "peft_config"):
        raise CheckpointError("The adapter belongs to a submodule of this model. Pass lora='merged'.")
    _require_lora(model.peft_config)
    layers = (module for module in model.modules() if isinstance(module, BaseTunerLayer))
    active = sorted({name for layer in layers for name in layer.active_adapters})
    if len(active) != 1:
        raise CheckpointError(
            f"An adapter folder holds one adapter, but the active ones are {active}. Choose one with set_adapter(name)."
        )
    return active[0]


def _require_lora(configs: dict[str, Any]) -> None:
    for name, config in configs.items():
        if config.peft_type != PeftType.LORA:
            raise CheckpointError(
                f"Only LoRA can be exported, and adapter {name!r} is {PeftType(config.peft_type).value}. "
                "Call shardwise.unshard(model), then the model's own save_pretrained."
            )
