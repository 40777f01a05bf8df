"""Reading a tensor-parallel plan, in transformers' words, into the regions that it divides. It changes nothing."""

import inspect
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from shardwise.errors import ShardwiseError
from shardwise.weights.quantized.format import quantized_in
from shardwise.weights.wrappers import is_a, is_transformers_model

ADOPTED_PLAN = "_shardwise_tp_plan"
"""An attribute of a model that torch's `parallelize_module` had split."""


class CannotDivideError(ShardwiseError):
    def __init__(self, kind: str, cause: str, cure: str = "") -> None:
        cure = cure or f"Leave out {kind} parallelism for this model"
        super().__init__(f"{kind.capitalize()} parallelism cannot divide this model: {cause}. {cure}.")
        self.cause = cause


class Style(NamedTuple):
    by_output: bool
    """Each rank computes some of the output's features. Otherwise it computes an addend of all, from some inputs."""
    is_paired: bool
    """Features stay divided from a colwise layer to a rowwise one. Any other takes and returns whole tensors."""
    packs: int = 1


_STYLES = {
    **dict.fromkeys(("colwise", "unit_colwise"), Style(True, True)),
    **dict.fromkeys(("rowwise", "unit_rowwise"), Style(False, True)),
    "packed_colwise": Style(True, True, packs=2),
    "packed_rowwise": Style(False, True, packs=2),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep", "embedding_colwise"), Style(True, False)),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep", "embedding_rowwise"), Style(False, False)),
}
# These ask for a whole weight whose gradient is added up over the group, which every weight gets anyway.
_WHOLE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "sequence_parallel", "local_params")
_LORA = (("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit"))
_LEAVE_WHOLE = "Give those layers the style 'replicate' in tp_plan, or leave out tensor parallelism"


@dataclass(eq=False)
class Planned:
    """A linear layer or an embedding."""

    name: str
    module: nn.Module
    """With LoRA, the wrapper around `base`."""
    base: Any
    style: Style

    @property
    def weight(self) -> nn.Parameter:
        """The parameter, or of a quantized weight its packed bytes."""
        quantized = quantized_in(self.base).get("weight")
        return self.base._parameters[quantized.keys[0] if quantized else "weight"]

    @property
    def dim(self) -> int:
        """Of its weight, along which that is divided."""
        return int(self.style.by_output == isinstance(self.base, nn.Embedding))

    @property
    def width(self) -> int:
        """Along `dim`, of each tensor that is fused there."""
        return self.base.weight.shape[self.dim] // self.style.packs


@dataclass(eq=False)
class Region:
    """Paired layers that feed each other and the innermost module around them, or an unpaired layer and its caller."""

    name: str
    module: nn.Module
    layers: list[Planned] = field(default_factory=list)
    parameters: list[tuple[nn.Module, str]] = field(default_factory=list)
    """Those outside the layers that have a row for each head or feature, such as attention sinks."""

    @property
    def is_paired(self) -> bool:
        return self.layers[0].style.is_paired


def read_plan(
    model: nn.Module,
    overrides: Mapping[str, str] | None = None,
    left_alone: Container[object] = (),
    *,
    strict: bool = True,
) -> list[Region]:
    """The model's own plan, with the user's `overrides`. Unless `strict`, what cannot be divided is left out."""
    modules = dict(model.named_modules())
    paired: list[Planned] = []
    regions, loose, unknown = [], [], []
    for name, word in styles_by_name(model, overrides).items():
        parent, _, key = name.rpartition(".")
        members = modules[name].parameters() if name in modules else [modules[parent]._parameters[key]]
        if word in _WHOLE or any(each in left_alone for each in members):
            continue
        if name not in modules and word == "colwise":
            loose.append((parent, key))
        elif name not in modules or word not in _STYLES:
            unknown.append((name, f"its plan gives {name} the style {word!r}, which Shardwise does not have"))
        elif (layer := _planned(name, modules[name], _STYLES[word])) is None:
            if _STYLES[word].is_paired:
                unknown.append((name, f"{name} {_why_not_planned(modules[name])}"))
        elif layer.style.is_paired:
            paired.append(layer)
        else:
            caller = next(each for each in _ancestors(name) if _is_callable(modules[each]) or not each)
            regions.append(Region(caller, modules[caller], [layer]))
    if unknown and strict:
        raise CannotDivideError("tensor", unknown[0][1], _LEAVE_WHOLE)
    spoilt = {name.rpartition(".")[0] for name, _ in unknown}
    found = _pair([layer for layer in paired if layer.name.rpartition(".")[0] not in spoilt], modules)
    for parent, key in loose:
        if region := next((found[each] for each in _ancestors(f"{parent}.{key}") if each in found), None):
            region.parameters.append((modules[parent], key))
    return [*found.values(), *regions]


def styles_by_name(model: nn.Module, overrides: Mapping[str, str] | None) -> dict[str, str]:
    """For modules and parameters. A key of the user's may leave out the start of a name, such as what PEFT adds."""
    named = [*model.named_modules(), *model.named_parameters(remove_duplicate=False)]
    names = {name: re.sub(r"(?<![^.])(_orig_mod|base_layer)\.", "", name) for name, _ in named if name}
    styles: dict[str, str] = {}
    for prefix, owner in model.named_modules():
        plan = getattr(owner, ADOPTED_PLAN, None) if ADOPTED_PLAN in vars(owner) else _own_plan(owner)
        start = re.escape(f"{names[prefix]}.") if prefix else ""
        for key, word in (plan or {}).items():
            styles |= dict.fromkeys(_matching(names, start + _pattern(key)), word)
    for key, word in (overrides or {}).items():
        if not (matched := _matching(names, rf"(.+\.)?{_pattern(key)}")):
            raise ShardwiseError(f"tp_plan has {key!r}, which names no module or parameter of this model.")
        styles |= dict.fromkeys(matched, word)
    return {name: styles[name] for name in names if name in styles}


def _own_plan(module: nn.Module) -> Mapping[str, str] | None:
    return vars(module).get("_tp_plan") if is_transformers_model(module) else None


def _pattern(key: str) -> str:
    return re.escape(key).replace(r"\*", "[^.]+")


def _matching(names: dict[str, str], pattern: str) -> list[str]:
    matches = re.compile(pattern).fullmatch
    return [name for name, plain in names.items() if matches(plain)]


def _planned(name: str, module: Any, style: Style) -> Planned | None:
    has_lora = any(is_a(module, *kind) for kind in _LORA) and not module.lora_variant
    base = module.base_layer if has_lora else module
    if quantized := quantized_in(base).get("weight"):
        is_dividable = isinstance(base, nn.Linear) and style.is_paired and not quantized.format.quantizes_inputs
        return Planned(name, module, base, style) if is_dividable else None
    if "weight" not in base._parameters:
        return None
    if isinstance(base, nn.Embedding):
        is_plain = base.max_norm is None and not base.scale_grad_by_freq and style.packs == 1 and _only_looks_up(base)
        return Planned(name, module, base, style._replace(is_paired=False)) if is_plain else None
    # A region's first forward is compared with the whole one's. That of an unpaired layer must be known to be plain.
    is_plain = _forward_of(base) is nn.Linear.forward
    return Planned(name, module, base, style) if isinstance(base, nn.Linear) and (style.is_paired or is_plain) else None


def _why_not_planned(module: nn.Module) -> str:
    if any(weight.format.quantizes_inputs for each in module.modules() for weight in quantized_in(each).values()):
        return "quantizes its inputs too, as LLM.int8() does, by scales that depend on all their features"
    return "is no plain linear layer, or has an adapter other than plain LoRA, such as DoRA"


def _only_looks_up(embedding: nn.Module) -> bool:
    """Any other forward may use the ids or the rows in a way that needs all of them. Gemma's only scales the rows."""
    owner = f"{(forward := _forward_of(embedding)).__module__}.{getattr(forward, '__qualname__', '')}"
    return forward is nn.Embedding.forward or bool(re.fullmatch(r"transformers\..*ScaledWordEmbedding\.forward", owner))


def _forward_of(module: nn.Module) -> Any:
    forward = inspect.unwrap(module.forward)
    return getattr(forward, "__func__", type(forward))


def _pair(layers: list[Planned], modules: dict[str, nn.Module]) -> dict[str, Region]:
    """Each layer goes to the innermost module that has one of the other kind too."""
    kinds = {(ancestor, layer.style.by_output) for layer in layers for ancestor in _ancestors(layer.name)}
    regions: dict[str, Region] = {}
    for layer in layers:
        around = (each for each in _ancestors(layer.name) if _is_callable(modules[each]))
        if (name := next((each for each in around if (each, not layer.style.by_output) in kinds), None)) is None:
            own, other = ("colwise", "rowwise") if layer.style.by_output else ("rowwise", "colwise")
            alone = "colwise_gather_output" if layer.style.by_output else "rowwise_split_input"
            cure = f"Give it the style {alone!r} in tp_plan"
            raise CannotDivideError("tensor", f"{layer.name} is {own}, and no layer beside it is {other}", cure)
        regions.setdefault(name, Region(name, modules[name])).layers.append(layer)
    # A region with one kind of layer only has its partners in those within it.
    for name, region in sorted(regions.items(), key=lambda item: -len(item[0])):
        if len({layer.style.by_output for layer in region.layers}) == 1:
            for inner in [each for each in regions if name in _ancestors(each)]:
                region.layers += regions.pop(inner).layers
    return regions


def _ancestors(name: str) -> Iterator[str]:
    """Innermost first. The last is the model itself."""
    while name:
        yield (name := name.rpartition(".")[0])


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
