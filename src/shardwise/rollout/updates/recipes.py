"""How a server makes each of an engine's weights from the trainer's own tensors, so that no rank has to gather one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise.checkpoint.exporting import LinearMerge, Rule


class Recipe(NamedTuple):
    """Merge LoRA into `source`, cast the result to `dtype`, and take a view of that."""

    source: str
    dtype: str
    lora: Sequence[tuple[str, str, float]] = ()
    is_transposed: bool = False
    view: tuple[Sequence[int], Sequence[int], int] | None = None
    """The arguments of `as_strided`, such as those for one expert of a fused weight."""


Recipes = dict[str, Recipe]


def after_merging(rules: Sequence[Rule], recipes: Recipes, outline: Mapping[str, Tensor]) -> Recipes | None:
    """The recipes for what `rules` make of these. None if one does more than rename or merge plain LoRA."""
    made: Recipes = {}
    for rule in rules:
        if isinstance(merge := rule.make, LinearMerge):
            lora = [(recipes[up].source, recipes[down].source, scaling) for up, down, scaling in merge.terms]
            made[merge.target] = Recipe(recipes[merge.weight].source, str(merge.dtype), lora, merge.is_transposed)
        elif (views := _views(rule, recipes, outline)) is None or any(each.view for each in views.values()):
            return None
        else:
            made |= views
    return made


def after_renaming(rules: Sequence[Rule], recipes: Recipes, outline: Mapping[str, Tensor]) -> Recipes | None:
    """The recipes for what `rules` make of these. None if one does more than rename, cut or transpose."""
    made: Recipes = {}
    for rule in rules:
        if (views := _views(rule, recipes, outline)) is None:
            return None
        made |= views
    return made


def _views(rule: Rule, recipes: Recipes, outline: Mapping[str, Tensor]) -> Recipes | None:
    """Run the rule on the meta device, and see which of its sources each result is a view of."""
    sources = {name: torch.empty(outline[name].shape, device="meta") for name in rule.sources}
    with _WithoutCopies():
        results = rule.make(dict(sources))
    names = {tensor: name for name, tensor in sources.items()}
    made = {}
    for target, result in results.items():
        name = names.get(result if result._base is None else result._base)
        if name is None or result._version or result.dtype != sources[name].dtype:
            return None
        view = None if result is sources[name] else (result.shape, result.stride(), int(result.storage_offset()))
        made[target] = recipes[name]._replace(view=view)
    return made


class _WithoutCopies(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (Tensor.contiguous, Tensor.clone) else func(*args, **kwargs or {})


def dtype_named(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))


def weights_from(recipes: Recipes, tensors: Mapping[str, Tensor], device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Tied names, which have equal recipes, come one after another with the same tensor."""
    users: dict[str, list[str]] = {}
    for name, recipe in recipes.items():
        users.setdefault(repr(recipe._replace(view=None)), []).append(name)
    for names in users.values():
        source, dtype, lora, is_transposed, _ = recipes[names[0]]
        merge = LinearMerge(source, tuple(lora), is_transposed, source, dtype_named(dtype))
        moved = {name: tensors[name].to(device) for name in merge.sources}
        whole = (merge(moved) if lora else moved)[source].to(merge.dtype)
        for name in names:
            if (view := recipes[name].view) is None:
                yield name, whole
            else:  # A tensor that was not copied lies somewhere within a larger storage.
                yield name, whole.as_strided(view[0], view[1], whole.storage_offset() + view[2]).contiguous()
