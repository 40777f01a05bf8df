"""`shard` in place of the steps by which Accelerate moves a model to its device and wraps it in DDP."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from shardwise.context_parallel import why_unsplittable
from shardwise.engine import (
    Parallel,
    arrange,
    as_list,
    ignore_buffers,
    is_ignored,
    is_sharded,
    quantized_parameters,
    set_data,
    shard,
)
from shardwise.model_parallel import why_undividable
from shardwise.weights.quantized.format import is_packed
from shardwise.weights.wrappers import ignored_by_ddp

_logger = logging.getLogger("shardwise")


def shard_for(accelerator: Any, model: nn.Module, options: dict[str, Any]) -> None:
    """What DDP would leave to each rank is ignored. So it is moved here, as Accelerate would have moved it."""
    left = _left_to_each_rank(accelerator, model) if has_plain(model) else []
    # A model on the meta device needs `shard` to give its buffers their values, so they are ignored only after that.
    later = set(left).intersection(model.buffers()) if _is_meta(model) else set()
    ignore = [each for each in (*as_list(options.get("ignore", ())), *left) if each not in later]
    options = options | {"ignore": ignore}
    shard(model, **options)
    keep_own_buffers(accelerator, model)
    device = accelerator.device if options.get("device") is None else options["device"]
    for tensor in set(left) - later:
        set_data(tensor, tensor.detach().to(device))


def keep_own_buffers(accelerator: Any, model: nn.Module) -> None:
    """Stop a sharded model from broadcasting the buffers that DDP would not."""
    ignore_buffers(model, _left_to_each_rank(accelerator, model))


def _left_to_each_rank(accelerator: Any, model: nn.Module) -> list[Tensor]:
    keeps_own_buffers = accelerator.ddp_handler and not accelerator.ddp_handler.broadcast_buffers
    return [*ignored_by_ddp(model), *(model.buffers() if keeps_own_buffers else ())]


def options_for(model: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    """One set of options serves several models, so each takes only the parts that are its own."""
    classes = (base for each in model.modules() for base in type(each).__mro__)
    options, members = dict(options), {*model.modules(), *model.parameters(), *model.buffers(), *classes}

    def own(choice: Any) -> list[Any]:
        return [item for item in as_list(choice) if not isinstance(item, nn.Module | Tensor | type) or item in members]

    if isinstance(units := options.get("units"), type | nn.Module | Iterable):
        options["units"] = own(units) or None
    options["ignore"] = own(options.get("ignore", ()))
    if options.get("quantize") == "nf4" and not quantized_parameters(model):
        del options["quantize"]
    grid, parallel = arrange(options.get("mesh"), options.get("parallel"))
    if (fitting := _fitting(model, parallel, options.get("tp_plan"))) != parallel:
        options |= {"mesh": grid, "parallel": fitting} | ({"tp_plan": None} if fitting.tensor == 1 else {})
    return options | values_for(model, options)


def _fitting(model: nn.Module, parallel: Parallel, plan: Any) -> Parallel:
    """Without the dimensions that cannot divide this model. The loaders still give a group's ranks one batch."""

    def warn(kind: str, refusal: str) -> None:
        if dist.get_rank() == 0:
            _logger.warning("The ranks of %s group all run this %s whole: %s.", kind, type(model).__name__, refusal)

    if parallel.context > 1 and (refusal := why_unsplittable(model)):
        warn("a context", refusal)
        parallel = replace(parallel, context=1, tensor=1)
    if any(map(is_packed, model.parameters())):  # Their shapes are known only once `shard` has taken them apart.
        return parallel
    if parallel.tensor > 1 and (refusal := why_undividable(model, tensor=parallel.tensor, plan=plan)):
        warn("a tensor", refusal)
        parallel = replace(parallel, context=1, tensor=1)
    if parallel.expert > 1 and (refusal := why_undividable(model, expert=parallel.expert)):
        warn("an expert", refusal)
        parallel = replace(parallel, expert=1)
    return parallel


def values_for(model: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    """`weights` and `init` are for whichever models are on the meta device."""
    return {name: options.get(name) if _is_meta(model) else None for name in ("weights", "init")}


def _is_meta(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def has_shards(model: nn.Module) -> bool:
    return any(map(is_sharded, model.parameters()))


def has_plain(model: nn.Module) -> bool:
    """Whether some parameter has yet to be given to `shard`."""
    return not all(is_sharded(each) or is_ignored(each) for each in model.parameters())
