"""PEFT's adapters on the meta device: which may start afresh, and which have lost trained values."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from shardwise.errors import ShardwiseError
from shardwise.weights.defaults import reset
from shardwise.weights.wrappers import is_a

# PEFT's other ways, such as PiSSA, start from the base weights, and change them.
_INDEPENDENT_OF_BASE = (True, False, "gaussian")


class FreshAdapters:
    """The LoRA matrices of a model that need no file."""

    def __init__(self, model: nn.Module) -> None:
        # An adapter for inference was meant to be loaded: a fresh one would silently do nothing.
        self._ways = {
            name: config.init_lora_weights
            for name, config in _configs(model).items()
            if getattr(config, "init_lora_weights", None) in _INDEPENDENT_OF_BASE and not config.inference_mode
        }
        self.tensors: set[Tensor] = set()
        for layer in model.modules():
            for _, matrix in self._matrices(layer):
                self.tensors.update(_tensors_in(matrix))

    def __call__(self, layer: Any) -> None:
        matrices = self._matrices(layer)
        for _, matrix in matrices:
            reset(matrix) if isinstance(matrix, nn.Module) else nn.init.normal_(matrix)
        for name in dict(matrices):
            layer.reset_lora_parameters(name, self._ways[name])

    def _matrices(self, layer: Any) -> list[tuple[str, Any]]:
        if not is_a(layer, "peft.tuners.lora", "LoraLayer"):
            return []
        tables = layer.lora_A, layer.lora_B, layer.lora_embedding_A, layer.lora_embedding_B
        return [(name, table[name]) for table in tables for name in self._ways if name in table]


def adapter_tensors(model: nn.Module) -> set[Tensor]:
    """What adapters of any kind have added to the model's layers."""
    return {tensor for name in _configs(model) for part in _parts(model, name) for tensor in _tensors_in(part)}


def refuse_trained_adapters(model: nn.Module, fresh: Collection[Tensor]) -> None:
    """PEFT loads an adapter onto the device of the layer beside it, and on the meta device nothing is left of it."""
    for name, config in _configs(model).items():
        if not any(tensor in fresh for part in _parts(model, name) for tensor in _tensors_in(part)):
            continue
        if _is_from_a_file(model, config) or _was_written(model, name, config) or _has_loaded_copies(model, name):
            raise ShardwiseError(
                f"The adapter {name!r} was loaded or changed on the meta device, where it keeps no values, and would "
                "start afresh. Add it with get_peft_model and a configuration made in code, outside "
                "`with torch.device('meta'):`, and call shard. Then load its values, within `with "
                "shardwise.gathered(model, writeback=True):`, by peft.set_peft_model_state_dict(model, "
                f"peft.load_peft_weights(folder), {name!r})."
            )


def _configs(model: nn.Module) -> dict[str, Any]:
    return {name: config for module in model.modules() for name, config in vars(module).get("peft_config", {}).items()}


def _parts(model: nn.Module, name: str) -> list[Any]:
    layers: list[Any] = [each for each in model.modules() if is_a(each, "peft.tuners.tuners_utils", "BaseTunerLayer")]
    tables = [getattr(layer, table, {}) for layer in layers for table in layer.adapter_layer_names]
    return [table[name] for table in tables if name in table]


def _tensors_in(part: nn.Module | Tensor) -> list[Tensor]:
    return list(part.parameters()) if isinstance(part, nn.Module) else [part]


def _is_from_a_file(model: nn.Module, config: Any) -> bool:
    """Loaders that assign tensors, in place of writing to them, leave no other trace."""
    was_read = "_peft_version_missing" in vars(config) or config.auto_mapping is not None
    # get_peft_model, which loads nothing, puts the model's own string in place of the one from the file.
    base = config.base_model_name_or_path
    return was_read and not (base and any(vars(module).get("name_or_path") is base for module in model.modules()))


def _was_written(model: nn.Module, name: str, config: Any) -> bool:
    """A LoRA matrix counts no writes if it was moved to the meta device, and only PEFT's own if it was made there."""
    if config.peft_type != "LORA":
        return False
    parts = _parts(model, name)
    linear = {param._version for part in parts if isinstance(part, nn.Module) for param in part.parameters()}
    embedding = {part._version for part in parts if isinstance(part, Tensor)}
    was_made_there = linear == {2} and embedding <= {1} and bool(config.init_lora_weights)
    return any(linear | embedding) and not was_made_there


def _has_loaded_copies(model: nn.Module, name: str) -> bool:
    """A fresh copy for `modules_to_save` is on its original's device, and has not been written to."""
    wrappers: list[Any] = [each for each in model.modules() if is_a(each, "peft.utils.other", "ModulesToSaveWrapper")]
    return any(
        original.is_meta and (not copy.is_meta or copy._version > 0)
        for wrapper in wrappers
        if name in wrapper.modules_to_save
        for original, copy in zip(
            wrapper.original_module.parameters(), wrapper.modules_to_save[name].parameters(), strict=False
        )
    )
