"""What the engine knows of a model under tensor or expert parallelism."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import nn

from shardwise.comm import EXPERT, ParallelGroup
from shardwise.context_parallel import Interceptor
from shardwise.errors import ShardwiseError
from shardwise.model_parallel.division import Division
from shardwise.model_parallel.experts import ExpertLayer, find_experts
from shardwise.model_parallel.layer import Layer, Mode
from shardwise.model_parallel.plan import ADOPTED_PLAN, CannotDivideError, Region, read_plan, styles_by_name
from shardwise.model_parallel.regions import HAS_PARTS, DividedRegion, is_cache
from shardwise.model_parallel.tensor_layers import TENSOR, Draws, TensorLayer
from shardwise.weights.wrappers import adapter_settings, is_transformers_model


class DividedModel:
    """Making one checks the plan, and changes nothing. The engine routes the calls of some modules through it."""

    def __init__(
        self,
        model: nn.Module,
        *,
        tensor: int = 1,
        expert: int = 1,
        plan: Mapping[str, str] | None = None,
        left_alone: Container[object] = (),
        divides_vocabulary: bool = True,
    ) -> None:
        self._model, self._mode = model, Mode()
        self._is_adopted = any(ADOPTED_PLAN in vars(module) for module in model.modules())
        found = find_experts(model, left_alone) if max(tensor, expert) > 1 else {}
        if expert > 1 and not found:
            raise CannotDivideError(EXPERT, f"{type(model).__name__} has no experts that take transformers' usual call")
        self.experts = [ExpertLayer(name, module, self._mode, expert) for name, module in found.items()]
        self.layers: dict[nn.Module, Layer] = {each.module: each for each in self.experts if each.weights}
        """Those that have divided weights."""
        self.entries = {model.get_submodule(name.rpartition(".")[0]) for name in found}
        """A forward is divided if it starts at or around one of these modules."""
        self.routers: dict[nn.Module, Interceptor] = {each.module: each.route for each in self.experts}
        self.interceptors: dict[nn.Module, Interceptor] = {each.module: each.run for each in self.experts}
        self._regions: list[tuple[Region, DividedRegion | None, list[TensorLayer]]] = []
        if tensor > 1:
            self._follow(plan, left_alone, tensor, divides_vocabulary)

    def _follow(
        self, plan: Mapping[str, str] | None, left_alone: Container[object], size: int, divides_vocabulary: bool
    ) -> None:
        model: Any = self._model
        owners: list[Any] = list(filter(is_transformers_model, model.modules()))
        heads = {owner.get_output_embeddings() for owner in owners}
        # Outside transformers, a sequence is split only if the plan says that it may be.
        is_asked = "sequence_parallel" in styles_by_name(model, plan).values()
        partitions: dict[nn.Parameter, object] = {}
        within = {inner for owner in owners for inner in owner.modules()}
        for region in read_plan(model, plan, left_alone):
            first = region.layers[0]
            is_vocabulary = first.module in heads or isinstance(first.base, nn.Embedding)
            if not region.is_paired and (first.width < size or (is_vocabulary and not divides_vocabulary)):
                continue
            division = self._division(region, size)
            own = {layer.weight: division.partition(layer) for layer in region.layers}
            if any(partitions.setdefault(weight, each) != each for weight, each in own.items()):
                if region.is_paired:
                    raise CannotDivideError(
                        TENSOR, f"{region.name} shares a weight with a layer that is divided another way"
                    )
                continue
            divided = DividedRegion(region, self._mode, is_adopted=self._is_adopted) if region.is_paired else None
            splits_sequence = is_asked or region.module in within
            layers = [
                TensorLayer(
                    each,
                    self._mode,
                    divided.draws if divided else Draws(),
                    is_head=each.module in heads,
                    splits_sequence=splits_sequence,
                )
                for each in region.layers
            ]
            self._regions.append((region, divided, layers))
            self.entries.add(region.module)
            self.layers |= {layer.module: layer for layer in layers}
            self.interceptors |= {layer.module: layer.run for layer in layers}
            self.interceptors |= {region.module: divided.run} if divided else {}
        if not self._regions:
            cure = "Pass one as tp_plan, such as {'layers.*.mlp.up': 'colwise', 'layers.*.mlp.down': 'rowwise'}"
            raise CannotDivideError(TENSOR, f"{type(model).__name__} has no plan that divides any of its layers", cure)

    def _division(self, region: Region, size: int) -> Division:
        return Division(region, size, as_torch_does=self._is_adopted)

    def regroup(self, tensor: ParallelGroup | None, expert: ParallelGroup | None) -> None:
        """The groups are no larger than was asked for. What was checked is forgotten, as on a rank that has joined."""
        self._mode.tensor, self._mode.expert = tensor, expert
        self.divide(
            *((tensor.size, tensor.rank) if tensor else (1, 0)), *((expert.size, expert.rank) if expert else (1, 0))
        )

    def divide(self, tensor_size: int, tensor_rank: int, expert_size: int, expert_rank: int) -> None:
        for region, divided, layers in self._regions:
            division = self._division(region, tensor_size)
            for layer in layers:
                layer.divide(division, tensor_rank)
            if divided is not None:
                divided.divide(division, tensor_rank)
        for experts in self.experts:
            experts.divide(expert_size, expert_rank)

    def adapter_switches(self) -> list[list[Any]]:
        """Of PEFT's wrappers. A token goes through the adapters of the rank that has its expert, and not its own."""
        return adapter_settings(self.layers)

    def begin_forward(self, args: Any, kwargs: Any, *, is_changed: bool, splits_sequence: bool) -> bool:
        """Whether an outermost call is to be divided. Generation is not, as each rank may have a length of its own."""
        mode, is_training = self._mode, self._model.training and torch.is_grad_enabled()
        caches = list(filter(is_cache, (*args, *kwargs.values())))
        if any(HAS_PARTS in vars(cache) for cache in caches):
            raise ShardwiseError(
                "This cache has only this rank's heads, as its forward was divided over a tensor group. To fill one "
                "whole, pass use_cache=True, in eval mode or without gradients."
            )
        shows_heads = kwargs.get(
            "output_attentions", getattr(vars(self._model).get("config"), "output_attentions", False)
        )
        is_generating = not is_training and bool(caches or kwargs.get("use_cache"))
        mode.is_enabled = not (is_generating or is_changed or (mode.tensor and shows_heads))
        mode.is_recorded, mode.splits_sequence = is_training, splits_sequence
        if torch.is_grad_enabled():
            mode.was_enabled.begin(mode.is_enabled)
        return mode.is_enabled


def why_undividable(model: nn.Module, **options: Any) -> str | None:
    """What can be told before it has run."""
    try:
        DividedModel(model, **options)
    except CannotDivideError as refusal:
        return refusal.cause
    return None
