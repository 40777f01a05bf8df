"""Which forward hooks take part in a probe.

A hook that changes values is a part of the model. One that only looks must not see a probe's NaNs, as it may keep them
for a loss. Only a call can tell the two apart. So a hook is left out of probes until a real forward has shown it to
change something.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_PART_OF_THE_MODEL = ("shardwise", "torch", "peft", "accelerate", "diffusers")

_changes: dict[object, bool] = {}
"""By a hook's code, so that one which is registered anew at each step is known."""


def changing_hooks(module: nn.Module) -> frozenset[object]:
    return frozenset(kind for _, _, kind in _hooks_in(module) if _changes.get(kind))


@contextmanager
def without_observers(module: nn.Module) -> Iterator[None]:
    with _replacing(module, lambda kind: not _changes.get(kind), lambda kind, hook: _do_nothing):
        yield


@contextmanager
def watching_new_hooks(module: nn.Module) -> Iterator[None]:
    with _replacing(module, lambda kind: kind not in _changes, lambda kind, hook: partial(_watch, kind, hook)):
        yield


def _watch(kind: object, hook: Callable[..., Any], *arguments: Any) -> Any:
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor) and not each.is_inference()]
    versions = [each._version for each in tensors]
    result = hook(*arguments)
    is_passed_on = result is None or any(result is each for each in arguments)
    _changes[kind] = _changes.get(kind) or not is_passed_on or versions != [each._version for each in tensors]
    return result


def _do_nothing(*_: Any) -> None:
    return None


@contextmanager
def _replacing(module: nn.Module, chosen: Callable[[object], bool], by: Callable[..., Any]) -> Iterator[None]:
    def restore(table: dict[int, Any], key: int, hook: Any) -> None:
        if key in table:  # A hook may remove itself.
            table[key] = hook

    with ExitStack() as stack:
        for table, key, kind in [each for each in _hooks_in(module) if chosen(each[2])]:
            stack.callback(restore, table, key, table[key])
            table[key] = by(kind, table[key])
        yield


def _hooks_in(module: nn.Module) -> Iterator[tuple[dict[int, Any], int, object]]:
    for table in (getattr(inner, name) for inner in module.modules() for name in _TABLES):
        for key, hook in table.items():
            while isinstance(hook, partial):
                hook = hook.func
            if str(getattr(hook, "__module__", "")).partition(".")[0] not in _PART_OF_THE_MODEL:
                yield table, key, getattr(hook, "__code__", type(hook))
