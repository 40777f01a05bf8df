"""What holds for any optimizer, sharded or not, and which kind of update each class makes."""

import gc
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer

from shardwise.errors import ShardwiseError

_O = TypeVar("_O", bound=Optimizer)

COUNTERS = ("step", "mu_product", "eta", "mu")
"""State that is one number. For a parameter that is one number too, shape cannot tell it from per-element state."""

HOST_COUNTERS = ("step", "mu_product")
"""Those that torch keeps on the host, unless the optimizer is fused or capturable."""

# By library and class, so that none has to be imported. The last two are the bases of all their library's Adams.
_PER_TENSOR = {
    ("torch", "Muon"),
    ("torch", "Adafactor"),
    ("transformers", "Adafactor"),
    ("bitsandbytes", "Optimizer8bit"),
    ("torchao", "_AdamBase"),
}
# Others of their kind are stopped by the first operation that needs a whole matrix.
_NOT_ELEMENTWISE = ("Adafactor", "Muon", "Optimizer8bit", "_AdamBase")
_COUPLED = ("LBFGS", "Prodigy", "DAdapt", "DoG", "Ranger21")
_ADAPTERS_WRAPPERS = ("AcceleratedOptimizer", "LightningOptimizer", "FabricOptimizer")

_vouched: WeakSet[Optimizer] = WeakSet()


def stepped_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def by_saved_id(optimizer: Optimizer, saved: dict[str, Any]) -> dict[Any, Tensor]:
    """Its parameters, by their keys in the `state_dict` `saved`. Groups that do not match are for torch to report."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    return dict(zip(keys, stepped_by(optimizer), strict=False))


def live_optimizers() -> list[Optimizer]:
    """All in this process, as a parameter is not told who holds it. By type, since isinstance wakes lazy proxies."""
    return [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer within wrappers that show its state as their own, as Accelerate's and Lightning's do."""
    for inner in map(vars(optimizer).get, ("optimizer", "_optimizer")):
        if isinstance(inner, Optimizer) and "state" not in vars(optimizer):
            return innermost(inner)
    return optimizer


def optimizers_within(optimizer: Optimizer) -> list[Optimizer]:
    """Those that it has as attributes, or in lists there."""
    lists = (value if isinstance(value, list | tuple) else [value] for value in vars(optimizer).values())
    return [each for values in lists for each in values if isinstance(each, Optimizer) and each is not optimizer]


def per_tensor(optimizer: _O) -> _O:
    """Promise that the optimizer's update of each tensor depends on that tensor alone, and return it.

    Its step then runs on whole tensors, each on one rank. Call this on every rank, before the first step or load.
    torch's Muon and Adafactor, and the optimizers of bitsandbytes and torchao, need no call.
    """
    if not isinstance(optimizer, Optimizer):
        raise ShardwiseError(f"per_tensor takes an optimizer that has been made, not {optimizer!r}.")
    inner = innermost(optimizer) if _named(optimizer, _ADAPTERS_WRAPPERS) else optimizer
    for wrapped in optimizers_within(inner):
        raise ShardwiseError(
            f"{type(inner).__name__} wraps a {type(wrapped).__name__}, and per_tensor takes no wrapper. If the one "
            "within needs whole tensors, pass that."
        )
    if _named(inner, _COUPLED) or inner.defaults.get("max_grad_norm"):
        raise coupling_error(inner, "its step size or its clipping comes from all of them")
    if not getattr(inner, "handles_narrow_state", False):  # Shardwise's own are right as they are.
        _vouched.add(inner)
    return optimizer


def is_per_tensor(optimizer: Optimizer) -> bool:
    """Whether its step runs on whole tensors, and its state for each lives on one rank."""
    return (inner := innermost(optimizer)) in _vouched or is_known(inner)


def is_known(optimizer: Optimizer) -> bool:
    """Whether it is per tensor by its class. A subclass with a step of its own may do anything there."""
    library = library_of(optimizer)
    return library is not None and type(innermost(optimizer)).step.__module__.partition(".")[0] == library


def library_of(optimizer: Optimizer) -> str | None:
    """Where it comes from, if it derives from a class that is known to update each tensor by itself."""
    kind: type = type(innermost(optimizer))
    return _library_of(kind)


@cache
def _library_of(kind: type) -> str | None:
    bases = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((base[0] for base in bases if base in _PER_TENSOR), None)


def require_shardable(optimizer: Optimizer) -> None:
    if _named(optimizer, ["LBFGS"]):
        raise coupling_error(optimizer, "it searches along one direction for all of them")
    if _named(optimizer, ["SparseAdam"]):
        raise ShardwiseError("SparseAdam needs sparse gradients, and sharded ones are dense. Use shardwise.AdamW.")
    is_handled = is_per_tensor(optimizer) or getattr(optimizer, "handles_narrow_state", False)
    if not is_handled and _named(optimizer, _NOT_ELEMENTWISE):
        raise ShardwiseError(
            f"{type(optimizer).__name__} needs whole tensors, and each rank has a flat slice. If its update of each "
            "tensor depends on that tensor alone, pass it to shardwise.per_tensor."
        )


def coupling_error(optimizer: Optimizer, how: str) -> ShardwiseError:
    return ShardwiseError(
        f"{type(optimizer).__name__} couples its tensors: {how}. So it cannot update them one at a time, on different "
        "ranks. Use another optimizer, and shardwise.clip_grad_norm_ for clipping."
    )


def _named(optimizer: Optimizer, parts: Iterable[str]) -> bool:
    return any(part in base.__name__ for part in parts for base in type(optimizer).__mro__)
