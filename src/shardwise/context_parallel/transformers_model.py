"""Splitting a transformers model at its blocks.

The model's own code makes embeddings, positions and masks for the whole sequence, as it would in one process. Each
block then gets this rank's tokens of them as plain tensors, and what it returns becomes a `SplitTensor`. So the model's
own loss shifts whole labels, and its own head pools over all tokens.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import Cache, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from shardwise.comm import ParallelGroup, digest_of
from shardwise.context_parallel.randomness import common_randomness
from shardwise.context_parallel.split_model import CannotSplitError, Run, SplitModel, with_whole_gradients
from shardwise.context_parallel.split_tensor import Cut
from shardwise.context_parallel.transformers_attention import SplitAttention
from shardwise.context_parallel.transformers_blocks import Block, as_split, cut_for, hidden_states_in
from shardwise.errors import ShardwiseError

_logger = logging.getLogger("shardwise")


class TransformersModel(SplitModel):
    def __init__(self, name: str, root: Any) -> None:
        super().__init__(name, root)
        if root.config.is_encoder_decoder:
            raise CannotSplitError(f"{type(root).__name__} has an encoder and a decoder")
        kind = type(root.config.get_text_config())
        names = {module: path for path, module in root.named_modules(prefix=name)}
        if not (blocks := dict.fromkeys(_blocks_in(root, root, kind))):
            raise CannotSplitError(f"{type(root).__name__} has no list of transformer blocks")
        self.entries = [
            module
            for module in names
            if isinstance(module, PreTrainedModel) and not blocks.keys().isdisjoint(module.modules())
        ]
        owners = (module for entry in self.entries for module in entry.modules())
        configs = (config for module in owners if isinstance(config := vars(module).get("config"), kind))
        self._attention = SplitAttention(list({id(config): config for config in configs}.values()))
        self._blocks = [Block(names[module], module, self._attention) for module in blocks]
        self.interceptors = dict.fromkeys(self.entries, self._run_model)
        self.interceptors |= {block.module: partial(self._run_block, block) for block in self._blocks}
        self._causes: set[str] = set()
        """Why some blocks run whole, as far as that has been said."""
        self._last: tuple[int, Cut] | None = None
        """The rows and the cut of the last block that was split."""

    def regroup(self, group: ParallelGroup) -> None:
        super().regroup(group)
        for block in self._blocks:
            block.verdicts.clear()

    def runs_whole(self, args: Any, kwargs: Any) -> bool:
        if self.root.training and torch.is_grad_enabled():
            return False
        return bool(kwargs.get("use_cache")) or _has_cache(args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _run_model(self, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return run(partial(self._model_forward, forward), args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _model_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_forward:
            return self._completed(forward(*args, **kwargs))
        if not self.group.is_together:
            with self._forward(is_split=False):
                return forward(*args, **kwargs)
        args, kwargs = self._prepared(args, kwargs)
        with self._forward(is_split=True), self._attention.chosen(), common_randomness(self.group):
            output = self._completed(forward(*args, **kwargs))
        self._judge()
        return output

    @torch.compiler.disable
    def _prepared(self, args: Any, kwargs: dict[str, Any]) -> Any:
        self._attention.check_implementation()
        self._last = None
        if _has_cache(args, kwargs):
            cure = "Train without one, and so without prefix tuning. To generate, call model.eval() first"
            raise CannotSplitError("it is given a cache of keys and values", cure)
        if kwargs.get("output_attentions", self._attention.configs[0].output_attentions):
            raise CannotSplitError("attention weights are length x length", "Leave out output_attentions")
        if "flash" in self._attention.implementation:
            # FlashAttention keeps packed documents apart by itself. transformers' masks do so only without a cache.
            kwargs = kwargs | {"use_cache": False}
            if kwargs.get("cu_seq_lens_q") is not None and kwargs.get("position_ids") is None:
                raise CannotSplitError("it finds documents by their positions", "Pass position_ids too")
        # A model around this one may have drawn these. Its dropout may differ by rank, so other inputs may too.
        tokens = [each for each in tree_leaves((args, kwargs)) if type(each) is Tensor and not each.is_floating_point()]
        self.group.check(f"a batch with the checksum {digest_of(tokens):x}")
        return with_whole_gradients(self.group, (args, kwargs))

    @torch.compiler.disable
    def _completed(self, output: Any) -> Any:
        """transformers collects some outputs from within blocks, where they are plain parts."""
        for leaf in tree_leaves(output):
            if isinstance(leaf, Cache):  # No block has filled it.
                vars(leaf).update(update=_refuse_cache, get_seq_length=_refuse_cache)
        if self._last is None:
            return output
        if isinstance(output, Mapping):
            for name in output.keys() & {"router_logits", "hidden_states"}:
                output[name] = as_split(*self._last, output[name])  # type: ignore[index]
        elif type(output) is tuple:
            output = tuple(as_split(*self._last, each) if type(each) is tuple else each for each in output)
        return output

    @torch.compiler.disable
    def _judge(self) -> None:
        """After each forward, and so before any update."""
        if not (verdicts := [verdict for block in self._blocks for verdict in block.verdicts.values()]):
            return
        causes = list(dict.fromkeys(each.mixing for each in verdicts if each.mixing))
        if not any(each.attends and not each.mixing for each in verdicts):
            raise CannotSplitError(causes[0] if causes else "its blocks do not use transformers' attention interface")
        if (news := [cause for cause in causes if cause not in self._causes]) and self.group.host_group.rank == 0:
            count = f"{len(causes)} of {len(self._blocks)} blocks"
            _logger.warning("%s run on the whole sequence, on each rank of a context group: %s.", count, news[0])
        self._causes.update(causes)

    @torch.compiler.disable(recursive=False)
    def _run_block(self, block: Block, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._is_splitting():
            return run(forward, args, kwargs)
        hidden = hidden_states_in(block, args, kwargs)
        if cut := cut_for(self.group, hidden):
            self._last = len(hidden), cut
        return block.run(cut, run, forward, args, kwargs)


def _blocks_in(module: nn.Module, owner: Any, kind: type, *, is_listed: bool = False) -> Iterator[nn.Module]:
    """Those of the models within `module` that have a config of this `kind`. A wrapper may lie around each."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    is_listed |= isinstance(module, nn.ModuleList)
    for child in module.children():
        is_named = type(child).__name__ in (owner._no_split_modules or ())
        if is_listed and (is_named or isinstance(child, GradientCheckpointingLayer)):
            if isinstance(owner.config, kind):
                yield child
        else:
            yield from _blocks_in(child, owner, kind, is_listed=is_listed)


def _has_cache(args: Any, kwargs: Any) -> bool:
    return any(isinstance(each, Cache) for each in (*args, *kwargs.values()))


def _refuse_cache(*_: Any, **__: Any) -> NoReturn:
    raise ShardwiseError(
        "This cache is empty, as its forward was split over a context group. To fill one, pass use_cache=True, in "
        "eval mode or without gradients. Each rank then runs the whole sequence."
    )
