"""The memory that a microbatch takes between its forward and its backward."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from shardwise.context_parallel import largest_share
from shardwise.engine import UnitPlan, feed_forward_layers, recomputed_modules
from shardwise.plan.parts import Parts
from shardwise.train.balancing import experts_per_token
from shardwise.train.head import chunked_head, loss_bytes
from shardwise.train.miniature import without_logging
from shardwise.train.packing import can_pack, packed_attention, packed_inputs

_LOOPED_TOKENS = 16
_FULL_LOGITS = 3 * 4  # Bytes each, when backward starts: what the softmax saved and two gradients, in fp32.


@dataclass(frozen=True)
class Sizes:
    """Bytes for each unit, in a forward of so many `tokens`."""

    tokens: int
    traced: bool
    own: Counter[UnitPlan] = field(default_factory=Counter)
    """What recomputing it would free."""
    inputs: Counter[UnitPlan] = field(default_factory=Counter)
    """What it would keep instead."""
    feed_forward: Counter[UnitPlan] = field(default_factory=Counter)
    """The part of `own` that its feed-forward layers keep."""


class Microbatch(NamedTuple):
    """Sequences by tokens, and the options that change what a rank keeps of them."""

    rows: int
    length: int
    context: int = 1
    tile_tokens: int = 0
    offload_inputs: bool = False
    tensor: int = 1
    expert: int = 1

    @property
    def tokens(self) -> int:
        """On one rank, between the layers."""
        return self.rows * -(-self.length // (self.context * self.tensor))


@dataclass(frozen=True)
class Activations:
    """Bytes, for one microbatch. Each list has an entry for each number of recomputed blocks, from none to all."""

    saved: list[int]
    """What autograd holds when forward ends."""
    peaks: list[int]
    offloaded: list[int]
    traced: bool
    exchanged: int = 0
    """What a rank sends to its groups in one block's forward, as a mean over the blocks."""

    @property
    def blocks(self) -> int:
        return len(self.peaks) - 1


def measure(
    model: Any, plans: Sequence[UnitPlan], compute: dict[nn.Parameter, torch.dtype], shape: tuple[int, int], packs: bool
) -> Sizes:
    """For `shape`, which is sequences by tokens, on one rank. With `packs`, as `train` would pack them if it can."""
    try:
        with without_logging():  # torch logs a traceback for each operation that fails on such tensors.
            return _trace(model, plans, compute, _quick_shape(model, *shape), packs)
    except Exception:  # Any model may fail on tensors without values, in its own way.
        return _from_matrices(model, plans, compute, shape[0] * shape[1])


def _quick_shape(model: nn.Module, rows: int, length: int) -> tuple[int, int]:
    """Mamba's first kind of layer loops over a sequence, and keeps as much for each token. So it gets short ones."""
    loops = any(name.endswith("A_log") and param.ndim > 1 for name, param in model.named_parameters())
    return (rows * length // _LOOPED_TOKENS, _LOOPED_TOKENS) if loops and length > _LOOPED_TOKENS else (rows, length)


def estimate(
    model: Any,
    plans: Sequence[UnitPlan],
    compute: dict[nn.Parameter, torch.dtype],
    sizes: Sizes,
    microbatch: Microbatch,
    parts: Parts,
) -> Activations:
    """`sizes` may be for another number of tokens, and are then scaled."""
    tokens, table = microbatch.tokens, model.get_input_embeddings().weight
    own, inputs, feed_forward = (
        Counter({plan: size * tokens // sizes.tokens for plan, size in each.items()})
        for each in (sizes.own, sizes.inputs, sizes.feed_forward)
    )
    if (head := chunked_head(model)) is None:
        loss = tokens * len(table) * _FULL_LOGITS
    else:
        loss = loss_bytes(head, model.config.get_text_config(), compute[cast(nn.Parameter, head.weight)], tokens)
    counted, plan_of = recomputed_modules(plans, len(plans)), {plan.roots[0]: plan for plan in plans}
    output = model.get_output_embeddings()
    blocks = {plan_of[module] for module in counted if module is not output}
    per_token, tile, exchanged = table.shape[1] * compute[table].itemsize, 0, 0
    if 0 < microbatch.tile_tokens < tokens:
        tile = max(feed_forward.values(), default=0) * microbatch.tile_tokens // tokens
        own.subtract({plan: size - tokens * per_token for plan, size in feed_forward.items() if size})
    if microbatch.context > 1:
        added, exchanged = _split_attention(model.config.get_text_config(), microbatch)
        own.update(dict.fromkeys(blocks, added * compute[table].itemsize))
        exchanged *= compute[table].itemsize
    if microbatch.context * microbatch.tensor > 1:
        own[plans[0]] += microbatch.rows * microbatch.length * per_token  # All tokens' embeddings, or their gradient.
    # A region keeps the tokens of its whole tensor group, and so does the first block's norm, twice.
    others, routed = (microbatch.tensor - 1) * tokens * per_token, experts_per_token(model.config.get_text_config())
    own[plans[0]] += 2 * others
    for plan in blocks:
        if plan in parts.whole or microbatch.tile_tokens:
            own[plan] *= microbatch.tensor
        else:
            own[plan] += parts.regions[plan] * others
        sent = routed * tokens * per_token * (plan in parts.mixtures and microbatch.expert > 1)
        exchanged += 2 * (parts.regions[plan] * others + sent - sent // microbatch.expert) // len(blocks)

    saved, peaks, offloaded = [], [], []
    for option in (*range(len(blocks)), True):
        recomputed = [plan_of[module] for module in recomputed_modules(plans, option)]
        held = [inputs[plan] for plan in recomputed]
        moved = [tokens * per_token for plan in recomputed if microbatch.offload_inputs and plan in blocks]
        kept = own[plans[0]] + sum(held) - sum(moved[2:])  # One is in use, and one is on its way.
        saved.append(kept + own.total() - own[plans[0]] - sum(own[plan] for plan in recomputed))
        # By the time that backward recomputes a unit, the loss and the later units have given their memory back.
        peaks.append(max(saved[-1] + max(loss, tile), kept + tile + max((own[plan] for plan in recomputed), default=0)))
        offloaded.append(sum(1 << (size - 1).bit_length() for size in moved))  # torch pins powers of two.
    return Activations(saved, peaks, offloaded, sizes.traced, exchanged)


def _split_attention(config: Any, microbatch: Microbatch) -> tuple[int, int]:
    """Elements that a block keeps beyond its share of one rank's, and those that it sends, on the busiest rank."""
    heads, ranks = config.num_attention_heads, microbatch.context
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    heads = -(-heads // microbatch.tensor)
    key_heads = next(count for count in range(-(-key_heads // microbatch.tensor), heads + 1) if heads % count == 0)
    # The queries and the output, and then the keys and the values.
    asked, seen = (
        2 * microbatch.rows * width * each for each in largest_share(ranks, heads, key_heads, microbatch.length)
    )
    unsplit = microbatch.tokens * microbatch.tensor * width * (heads + 2 * key_heads)
    return asked + seen - unsplit, (asked + seen) * (ranks - 1) // ranks


def _trace(
    model: Any, plans: Sequence[UnitPlan], compute: dict[nn.Parameter, torch.dtype], shape: tuple[int, int], packs: bool
) -> Sizes:
    """Run forward on tensors that have shapes and no memory, and count each storage that autograd keeps."""
    running = [plans[0]]
    saved: dict[torch.UntypedStorage, UnitPlan] = {}
    inputs: dict[torch.UntypedStorage, UnitPlan] = {}
    feed_forward: dict[torch.UntypedStorage, UnitPlan] = {}
    layers: list[nn.Module] = []

    def note(tensor: Tensor) -> None:
        # A unit's input stays whether that unit is recomputed or not. All else goes with the last unit to save it.
        storage = tensor.untyped_storage()
        stays = inputs.pop(storage, None) is not None or saved.get(storage) is plans[0]
        saved[storage] = plans[0] if stays else running[-1]
        if layers and not stays:
            feed_forward[storage] = running[-1]

    def enter(plan: UnitPlan, module: nn.Module, args: Any, kwargs: Any) -> None:
        running.append(plan)
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and saved.get(leaf.untyped_storage()) is not plans[0]:
                inputs.setdefault(leaf.untyped_storage(), plan)

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as stack:
        for plan in plans[1:]:
            for root in plan.roots:
                stack.enter_context(root.register_forward_pre_hook(partial(enter, plan), with_kwargs=True))
                stack.enter_context(root.register_forward_hook(leave))
        for layer in feed_forward_layers(model):
            stack.enter_context(layer.register_forward_pre_hook(lambda own, _: layers.append(own)))
            stack.enter_context(layer.register_forward_hook(lambda *_: layers.clear()))
        if head := chunked_head(model):  # It saves nothing, so here it gets no rows.
            stack.enter_context(
                head.register_forward_pre_hook(lambda _, args: args[0].new_empty(1, 0, head.in_features))
            )
        # With no cache, transformers looks in the positions' values for packed sequences. Finding no values, it would
        # build a dense mask that a real run lacks. The cache's keys and values are those that attention saves anyway.
        options: dict[str, Any] = {"use_cache": True}
        if packs and can_pack(model.config, shape[1]):
            stack.enter_context(packed_attention(model.config))
            options = packed_inputs([shape[1]] * shape[0], torch.from_numpy) | {"use_cache": False}
            shape = 1, shape[0] * shape[1]
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(note, _never_unpacked))
        state = {
            name: torch.empty(param.shape, dtype=compute[param], requires_grad=param.requires_grad)
            for name, param in model.named_parameters()
        } | {name: torch.empty(buffer.shape, dtype=buffer.dtype) for name, buffer in model.named_buffers()}
        torch.func.functional_call(model, state, (), {"input_ids": torch.zeros(shape, dtype=torch.int64), **options})

    weights = {tensor.untyped_storage() for tensor in state.values()}
    sizes = Sizes(shape[0] * shape[1], traced=True)
    for total, storages in ((sizes.own, saved), (sizes.inputs, inputs), (sizes.feed_forward, feed_forward)):
        for storage, plan in storages.items():
            total[plan] += 0 if storage in weights else storage.nbytes()
    return sizes


def _never_unpacked(_: None) -> Tensor:
    raise AssertionError("A traced forward has no backward.")


def _from_matrices(
    model: Any, plans: Sequence[UnitPlan], compute: dict[nn.Parameter, torch.dtype], tokens: int
) -> Sizes:
    """Each matrix or chosen expert keeps its input and output, and norms and activations half as much again."""
    table = model.get_input_embeddings().weight
    vocabulary, width = table.shape
    chosen = experts_per_token(model.config.get_text_config())

    def kept(param: nn.Parameter) -> int:
        if param.ndim not in (2, 3) or vocabulary in param.shape:
            return 0
        elements = tokens * sum(param.shape[-2:]) * (chosen if param.ndim == 3 else 1)
        return elements * compute[param].itemsize * 3 // 2

    inputs = dict.fromkeys(plans[1:], tokens * width * compute[table].itemsize)
    wide = {param for layer in feed_forward_layers(model) for param in layer.parameters()}
    own = Counter({plan: sum(map(kept, plan.params)) for plan in plans})
    feed_forward = Counter({plan: sum(map(kept, wide.intersection(plan.params))) for plan in plans})
    return Sizes(tokens, False, own, Counter(inputs), feed_forward)
