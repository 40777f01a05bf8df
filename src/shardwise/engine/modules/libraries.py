"""Methods of PEFT and transformers that change a model, and need more than the weights that a forward would get."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, wraps
from typing import Any

from torch import Tensor, nn

from shardwise.engine.tensor.scope import Caller, running_as, scope, scoped
from shardwise.engine.tensor.sharded import Role, ShardedTensor
from shardwise.engine.tensor.state_dict import StateTensor
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError
from shardwise.weights.quantized.format import quantized_in
from shardwise.weights.wrappers import is_a


def reading_exactly(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, with whole weights in their own dtypes if it computes new weights from them. It is local.

    Any other method gets them rounded to the compute dtype.
    """
    if name == "save_pretrained":
        return _taking_any_tensors(method)
    if name == "_cast_adapter_dtype":
        # PEFT would replace a 16-bit adapter that it loads into, so it is shown the fp32 masters.
        return scoped(method, Caller.USER)
    if (chosen := _EXACT_READERS.get(name)) is None:
        return method

    @wraps(method)
    def read(*args: Any, **kwargs: Any) -> Any:
        params = [param for param in map(sharded_param_of, chosen(*args)) if param and param.stand_in is None]
        params = [param for param in params if not param.flat.runtime.in_pass()]
        try:
            for param in params:
                param.stand_in = nn.Parameter(deepcopy(param.parameter), requires_grad=False)
            return method(*args, **kwargs)
        finally:
            for param in params:
                param.stand_in = None

    return read


def with_address(value: Any) -> Any:
    """A sharded tensor as a `state_dict` would have it. Libraries that save need addresses, to find ties."""
    if not isinstance(value, ShardedTensor) or isinstance(value, StateTensor):
        return value
    with running_as(Caller.USER):
        inner: Any = value.detach()
    return StateTensor.of(inner, value._spec.param.dtype if value._role is Role.WEIGHT else inner.dtype)


def _taking_any_tensors(save: Callable[..., Any]) -> Callable[..., Any]:
    """A script may pass its own `state_dict`, of parameters or their copies."""

    @wraps(save)
    def saved(*args: Any, **kwargs: Any) -> Any:
        require_loadable(args[0])
        if given := kwargs.get("state_dict"):
            kwargs["state_dict"] = {name: with_address(value) for name, value in given.items()}
        return save(*args, **kwargs)

    return saved


def require_loadable(model: nn.Module) -> None:
    """Raise if `save_pretrained` would write what `from_pretrained` cannot read."""
    if is_a(model, "peft", "PeftModel") or getattr(model, "_hf_peft_config_loaded", False):
        return
    if any(not weight.format.saves_as_loaded for each in model.modules() for weight in quantized_in(each).values()):
        raise ShardwiseError(
            "save_pretrained would write quantized weights that from_pretrained could not read. Call "
            "shardwise.export(path, model) for dequantized ones, or shardwise.save(path, model) for a checkpoint. A "
            "Trainer saves that way too, so give its model LoRA, or give it save_strategy='no'."
        )


def _adapters_of(layer: nn.Module, *_: Any) -> Iterable[Tensor]:
    return (each for name, each in layer.named_parameters() if not name.startswith("base_layer."))


def _old_weights(model: nn.Module, *args: Any) -> Iterable[Tensor]:
    return args[0].parameters() if args else ()


_EXACT_READERS: dict[str, Callable[..., Iterable[Tensor]]] = {
    "get_delta_weight": _adapters_of,
    "_init_added_embeddings_weights_with_mean": _old_weights,
    "_init_added_lm_head_weights_with_mean": _old_weights,
    "_init_added_lm_head_bias_with_mean": _old_weights,
}


def patch_peft() -> None:
    """After a merge, PEFT compares the addresses of the embedding and the head, to see if they are still tied."""
    if (tuner := getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTuner", None)) is not None:
        _patch_tuner(tuner)


@cache
def _patch_tuner(tuner: Any) -> None:
    tuner._unload_and_optionally_merge = comparing_addresses()(tuner._unload_and_optionally_merge)


@contextmanager
def comparing_addresses() -> Iterator[None]:
    """Around code that calls `data_ptr` on weights only to find those that are tied."""
    before, scope.compares_addresses = scope.compares_addresses, True
    try:
        yield
    finally:
        scope.compares_addresses = before
