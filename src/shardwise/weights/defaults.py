"""How a module is initialised when the user does not say: as torch, transformers and PEFT would."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardwise.weights.wrappers import is_a, is_transformers_model

Initialiser = Callable[[nn.Module], object]

# PEFT's other ways, such as PiSSA, start from the base weights, and change them.
_INDEPENDENT_OF_BASE = (True, False, "gaussian")


def reset(module: Any) -> None:
    """What the constructors of torch.nn's layers do."""
    for name in ("reset_parameters", "_reset_parameters"):
        if callable(method := getattr(type(module), name, None)):
            method(module)
            return


def library_initialiser(model: nn.Module) -> Initialiser:
    """Gives a module to the `_init_weights` of the nearest transformers model around it, if there is one."""
    owners: dict[nn.Module, Any] = {}
    for outer in filter(is_transformers_model, model.modules()):
        owners |= dict.fromkeys(outer.modules(), outer)
    return lambda module: owners[module]._init_weights(module) if module in owners else None


class FreshAdapters:
    """The LoRA matrices of a model that need no file."""

    def __init__(self, model: nn.Module) -> None:
        configs = {name: c for module in model.modules() for name, c in vars(module).get("peft_config", {}).items()}
        # An adapter for inference was meant to be loaded: a fresh one would silently do nothing.
        self._ways = {
            name: config.init_lora_weights
            for name, config in configs.items()
            if getattr(config, "init_lora_weights", None) in _INDEPENDENT_OF_BASE and not config.inference_mode
        }
        self.tensors: set[Tensor] = set()
        for layer in model.modules():
            for _, matrix in self._matrices(layer):
                self.tensors.update(matrix.parameters() if isinstance(matrix, nn.Module) else [matrix])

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
