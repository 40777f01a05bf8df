"""Between `state_dict` names and the keys of Megatron-Core's `sharded_state_dict`, with no Megatron to ask.

The layers of a block are stacked on a new first axis unless they differ, a layer's experts on a further one, and
layer norms are named as in Transformer Engine, which fuses each with the linear layer after it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product
from math import prod
from typing import NamedTuple

from shardwise.checkpoint.formats.dcp.sidecar import ItemRef
from shardwise.checkpoint.schema.contents import EXTRA_STATE, Spec

_BLOCK = r"(?:.*\.)?(?:decoder|encoder)\.layers\."
_LAYER = re.compile(rf"({_BLOCK})(\d+)\.(.+)")
_STACKED_LAYERS = re.compile(rf"({_BLOCK})(\D.*)")
_EXPERT = re.compile(r"(.*\.experts\.)local_experts\.(\d+)\.(.+)")
_STACKED_EXPERTS = re.compile(r"(.*\.experts\.)experts\.(\D.*)")
# A layer of multi-token prediction. Later versions have renamed the module, and kept its key. Mamba's is a whole stack.
_PREDICTOR = re.compile(
    r"((?:.*\.)?mtp\.layers\.\d+\.)(transformer_layer|mtp_model_layer)(\.(?!layers\.|final_norm).+)"
)
_PREDICTOR_KEY = "transformer_layer"
_LINEAR_WEIGHT = re.compile(r"(.*\.(?:linear_\w+|eh_proj))\.weight")
_EXTRA_STATE_ITEM = re.compile(rf"(.+\.{EXTRA_STATE})/shard_(\d+(?:\.\d+)*)_[\d.]+")
_FUSED_NORMS = {
    ".input_layernorm.": ".self_attention.linear_qkv.layer_norm_",
    ".pre_mlp_layernorm.": ".mlp.linear_fc1.layer_norm_",
}


class Stacked(NamedTuple):
    ref: ItemRef
    counts: tuple[int, ...] = ()
    """The length of each new axis."""


class ModelKeys:
    """The keys of one model, given all of its tensors by name."""

    def __init__(self, specs: Mapping[str, Spec]) -> None:
        # Multi-latent attention has no linear_qkv, and Megatron leaves the norms of such a model alone.
        self._fuses_norms = not any(".self_attention.linear_kv_up_proj." in name for name in specs)
        blocks: dict[str, dict[int, set[object]]] = defaultdict(lambda: defaultdict(set))
        for name, spec in specs.items():
            if match := _LAYER.fullmatch(name):
                blocks[match[1]][int(match[2])].add((match[3], spec.shape))
        self._uniform = {block for block, layers in blocks.items() if all(v == layers.get(0) for v in layers.values())}
        positions: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        for item, position in map(self._ref_of, specs):
            positions[item].append(position)
        self._counts = {item: tuple(max(axis) + 1 for axis in zip(*at, strict=True)) for item, at in positions.items()}

    def stack(self, specs: Mapping[str, Spec]) -> dict[str, Stacked]:
        """Place tensors that are named like the model's: its own, or one state key of an optimizer's state.

        A stack can have no hole, so where a layer lacks the tensor, or has another dtype, each keeps its own name.
        """
        members: dict[str, dict[str, ItemRef]] = defaultdict(dict)
        for name in specs:
            ref = self._ref_of(name)
            members[ref.item][name] = ref
        referenced = {}
        for item, refs in members.items():
            counts = self._counts.get(item, (0,))
            alike = len({(specs[name].shape, specs[name].dtype) for name in refs}) == 1
            full = alike and len(refs) == prod(counts)
            for name, ref in refs.items():
                referenced[name] = Stacked(ref, counts) if full else Stacked(ItemRef(self._fused(name)))
        return referenced

    def _fused(self, name: str) -> str:
        is_in_layer = _LAYER.fullmatch(name) or _PREDICTOR.fullmatch(name)
        name = _with_predictor(name, _PREDICTOR_KEY)
        return _replace_all(name, _FUSED_NORMS.items()) if self._fuses_norms and is_in_layer else name

    def _ref_of(self, name: str) -> ItemRef:
        item, position = self._fused(name), []
        if (layer := _LAYER.fullmatch(item)) and layer[1] in self._uniform:
            item, position = layer[1] + layer[3], [int(layer[2])]
        if expert := _EXPERT.fullmatch(item):
            item, position = f"{expert[1]}experts.{expert[3]}", [*position, int(expert[2])]
        return ItemRef(item, tuple(position))


def extra_state_item(stacked: Stacked) -> str | None:
    """The item in which Megatron expects the FP8 state of the linear layer with this weight, if it is one."""
    linear = _LINEAR_WEIGHT.fullmatch(stacked.ref.item)
    if not linear:
        return None
    position, counts = (".".join(map(str, axes)) for axes in (stacked.ref.position or (0,), stacked.counts or (1,)))
    return f"{linear[1]}.{EXTRA_STATE}/shard_{position}_{counts}"


def extra_state_name(item: str) -> str | None:
    """The `state_dict` key of the extra state that this item holds, if it holds one."""
    match = _EXTRA_STATE_ITEM.fullmatch(item)
    return _name_at(match[1], tuple(map(int, match[2].split(".")))) if match else None


def unstack(key: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and position of each tensor in the item with this key."""
    axes = bool(_STACKED_LAYERS.fullmatch(key)) + bool(_STACKED_EXPERTS.fullmatch(key))
    # No file size bounds the axes of an item with no elements.
    if not axes or len(shape) < axes or not prod(shape):
        yield key, ()
        return
    for position in product(*map(range, shape[:axes])):
        yield _name_at(key, position), position


def _name_at(key: str, position: tuple[int, ...]) -> str:
    name = _STACKED_LAYERS.sub(rf"\g<1>{position[0]}.\2", key)
    return _STACKED_EXPERTS.sub(rf"\1local_experts.{position[-1]}.\2", name)


class Spelling:
    """Spells saved names as the model being loaded does, whose norms may be fused or not, under any wrapper.

    With no model, it spells them as a bare `GPTModel` of the local layer spec does.
    """

    def __init__(self, saved: Collection[str], wanted: Collection[str]) -> None:
        self._wanted = set(wanted)
        self._saved_prefix, self._wanted_prefix = wrapper_prefix(saved), wrapper_prefix(wanted)
        self._predictor = next((match[2] for match in map(_PREDICTOR.fullmatch, wanted) if match), _PREDICTOR_KEY)

    def __call__(self, name: str) -> str:
        if name in self._wanted:
            return name
        if name.startswith(self._saved_prefix):
            name = self._wanted_prefix + name.removeprefix(self._saved_prefix)
        name = _with_predictor(name, self._predictor)
        apart = _replace_all(name, ((fused, own) for own, fused in _FUSED_NORMS.items()))
        spellings = (name, apart, _replace_all(name, _FUSED_NORMS.items()))
        return next((spelling for spelling in spellings if spelling in self._wanted), apart)


def wrapper_prefix(names: Iterable[str]) -> str:
    """What comes before the model's own names, such as NeMo's `module.`."""
    matches = (re.match(r"((?:.*\.)?)decoder\.layers\.\d+\.(self_attention|mlp\.linear_)", name) for name in names)
    prefixes = {match[1] for match in matches if match}
    return prefixes.pop() if len(prefixes) == 1 else ""


def _with_predictor(name: str, module: str) -> str:
    return _PREDICTOR.sub(rf"\1{module}\3", name)


def _replace_all(name: str, replacements: Iterable[tuple[str, str]]) -> str:
    for old, new in replacements:
        name = name.replace(old, new)
    return name
