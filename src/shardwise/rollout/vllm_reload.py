"""Replacing a vLLM model's weights, and finding what that leaves out. vLLM itself only logs it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import to_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.platforms import current_platform

from shardwise.errors import ShardwiseError

Weights = Iterator[tuple[str, Tensor]]


def checked_reload(model: nn.Module, reload: Callable[[], object], *, is_quantized: bool) -> set[str]:
    """Run vLLM's `reload`, and return the names of the weights that it did not wholly replace."""
    coverage, load_weights = _Coverage(model, is_quantized=is_quantized), model.load_weights
    failures: list[Exception] = []

    def checked(weights: Weights) -> Collection[str] | None:
        """vLLM calls this with its layers taken apart, and puts them together only if it returns."""
        try:
            return coverage.load(load_weights, weights, lambda path: _is_waiting(model.get_submodule(path)))
        except Exception as error:
            failures.append(error)
            return None

    _forget_expert_kernels(model)
    # Its bare load_weights would write past the repacking that its kernels need, and its reload discards the result.
    vars(model)["load_weights"] = checked
    try:
        with _reassembled_on_failure(model):
            reload()
            if failures:
                raise failures[0]
    finally:
        del vars(model)["load_weights"]
    return coverage.unwritten


@contextmanager
def _reassembled_on_failure(model: nn.Module) -> Iterator[None]:
    """vLLM leaves the layer in which a reload failed on the meta device, and later reloads would write to that."""
    tables = ("_parameters", "_buffers", "_non_persistent_buffers_set")
    before = {layer: {table: copy(vars(layer)[table]) for table in tables} for layer in model.modules()}
    try:
        yield
    except BaseException:
        for layer, own in before.items():
            vars(layer).update(own)
            get_layerwise_info(layer).reset()
        raise


def _forget_expert_kernels(model: nn.Module) -> None:
    """On a CPU, vLLM packs experts only as it makes their kernel, which would misread those of any later load."""
    for layer in model.modules() if current_platform.is_cpu() else ():
        if isinstance(method := getattr(layer, "quant_method", None), UnquantizedFusedMoEMethod):
            method.moe_kernel = None


def _is_waiting(layer: nn.Module) -> bool:
    return get_layerwise_info(layer).can_load()


class DryRun:
    """A reload into a twin of the model that has no memory, so it can run while the model serves.

    Make it before the first reload, which wraps the weights' loaders.
    """

    def __init__(self, model: nn.Module, *, is_quantized: bool) -> None:
        self._model, self._is_quantized = model, is_quantized
        self._twin: Any = _twin_of(model, {})

    def unwritten(self, weights: Weights) -> set[str]:
        """The names of the model's weights that `weights` would not wholly replace."""
        coverage, copies = _Coverage(self._model, is_quantized=self._is_quantized), _CountedCopies()

        def is_partial(path: str) -> bool:
            own = self._twin.get_submodule(path).parameters(recurse=False)
            return any(copies.elements[each.untyped_storage()._cdata] < each.numel() for each in own)

        with torch.no_grad(), copies:
            coverage.load(self._twin.load_weights, weights, is_partial)
        return coverage.unwritten


def _twin_of(layer: nn.Module, twins: dict[nn.Module, nn.Module]) -> nn.Module:
    """Its tensors have the shapes of a checkpoint's, which vLLM has recorded for its own reloads."""
    if layer not in twins:
        twin = twins[layer] = copy(layer)
        for table, recorded in zip(
            ("_parameters", "_buffers"), get_layerwise_info(layer).restore_metadata, strict=True
        ):
            vars(twin)[table] = {
                name: None if tensor is None else restore_layer_refs(to_meta_tensor(tensor), twin)
                for name, tensor in (vars(layer)[table] | recorded).items()
            }
        twin._modules = {name: None if each is None else _twin_of(each, twins) for name, each in layer._modules.items()}
    return twins[layer]


class _CountedCopies(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.elements: Counter[int] = Counter()
        """By the storage that they were to be written to."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.copy_.default:
            return func(*args, **kwargs or {})
        args[1].expand_as(args[0])  # It raises if the copy would.
        self.elements[args[0].untyped_storage()._cdata] += args[0].numel()
        return args[0]


class _Coverage:
    """Of one load. vLLM counts a fused weight as loaded once any part of it has come."""

    def __init__(self, model: nn.Module, *, is_quantized: bool) -> None:
        self._model, self._is_quantized = model, is_quantized
        self._names: dict[Tensor, list[str]] = {}
        for name, param in model.named_parameters(remove_duplicate=False):
            self._names.setdefault(param, []).append(name)
        self.unwritten: set[str] = set()

    def load(self, load_weights: Any, weights: Weights, is_partial: Callable[[str], bool]) -> Collection[str] | None:
        loaded = load_weights(self._checking_ties(weights))
        if loaded is not None:
            # A quantized layer computes its scales, so only its weight can be looked for.
            wanted = (names for names in self._names.values() if not self._is_quantized or names[0].endswith(".weight"))
            self.unwritten.update(
                names[0] for names in wanted if not any(_plain(name) in loaded or name in loaded for name in names)
            )
        for path, layer in self._model.named_modules():
            if not self._is_quantized and isinstance(layer, LinearBase) and is_partial(path):
                self.unwritten.add(f"{path}.weight")
        return loaded

    def _checking_ties(self, weights: Weights) -> Weights:
        ties = {name: names for names in self._names.values() if len(names) > 1 for name in names}
        wrapped = {_plain(name): name for name in ties}
        seen: set[str] = set()
        previous = None
        for sent, tensor in weights:
            name = self._own_name(sent)
            if (name := wrapped.get(name, name)) in ties:
                if seen.intersection(ties[name]) and tensor is not previous:
                    raise ShardwiseError(
                        f"vLLM keeps {' and '.join(ties[name])} as one tensor, and the trainer has two, as when LoRA "
                        "adapts one of them. Make vLLM with hf_overrides={'tie_word_embeddings': False} and "
                        "load_format='dummy'."
                    )
                seen.add(name)
            previous = tensor
            yield sent, tensor
        # A layer may keep a repacked copy of a tied weight, so each must get it. But one layer may have two paths.
        reached = set(map(self._layer_of, seen))
        self.unwritten.update(
            name for name in ties if seen.intersection(ties[name]) and self._layer_of(name) not in reached
        )

    def _layer_of(self, name: str) -> nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])

    def _own_name(self, name: str) -> str:
        """vLLM renames some families' weights, such as those of a language model that has towers beside it."""
        mapper = getattr(self._model, "hf_to_vllm_mapper", None)
        return (mapper and mapper.map_name(name)) or name


def _plain(name: str) -> str:
    """Without what vLLM's own LoRA puts around a layer."""
    return name.replace(".base_layer.", ".")
