"""A stock optimizer's state for one parameter, of any structure, as plain tensors and plain data."""

import io
import sys
from collections.abc import Hashable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from shardwise.errors import ShardwiseError

_K = TypeVar("_K", bound=Hashable)
_TENSOR, _SUBCLASS, _OBJECT = "__tensor__", "__tensor_subclass__", "__object__"
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)

trusted_libraries: set[str] = set()
"""Those of the optimizers that were passed to `per_tensor`. State may hold objects of their classes alone."""


class PackedState(NamedTuple):
    """A tensor that is an entry of the state has that entry's name, and no place in the outline.

    One that lies deeper, in a list or in a tensor subclass, is named by its path, and the outline refers to it.
    """

    tensors: dict[str, Tensor]
    """All but those of no dimensions."""
    outline: dict[str, Any]

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "PackedState":
        """It shares the state's memory."""
        tensors: dict[str, Tensor] = {}
        outline = {name: _outline(value, str(name), tensors) for name, value in state.items()}
        return cls(tensors, {name: value for name, value in outline.items() if name not in tensors})

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def to(self, device: torch.device, *, copy: bool = False) -> "PackedState":
        return self._replace(tensors={name: tensor.to(device, copy=copy) for name, tensor in self.tensors.items()})

    def unpack(self, counters_on: torch.device | None = None) -> dict[str, Any]:
        """It shares the tensors. Those of no dimensions are copied, to `counters_on` if that is given."""
        left = dict(self.tensors)
        state = {name: _rebuild(value, left, counters_on) for name, value in self.outline.items()}
        return state | left


def describe(states: Mapping[_K, PackedState]) -> Tensor:
    """Bytes from which `allocate` makes the same states, but for the values of their tensors."""
    for leaf in tree_leaves([state.outline for state in states.values()]):
        if type(leaf) not in (*_PLAIN, Tensor):
            raise ShardwiseError(
                f"The optimizer's state has a {type(leaf).__name__}, which cannot be sent to another rank. It may "
                "have tensors, plain data, and simple objects of the optimizer's own library."
            )
    rows = {
        key: (state.outline, {name: (tuple(each.shape), each.dtype) for name, each in state.tensors.items()})
        for key, state in states.items()
    }
    torch.save(rows, file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def allocate(description: Tensor, device: torch.device | str) -> dict[Any, PackedState]:
    rows = torch.load(io.BytesIO(description.cpu().numpy().tobytes()), map_location="cpu", weights_only=True)
    return {
        key: PackedState(
            {name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in specs.items()}, outline
        )
        for key, (outline, specs) in rows.items()
    }


def contents(states: Mapping[_K, PackedState]) -> list[Tensor]:
    """The bytes of their tensors, in order. They are views of any that are contiguous, as those of `allocate` are."""
    tensors = (tensor for state in states.values() for tensor in state.tensors.values() if tensor.numel())
    return [tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in tensors]


def _outline(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    if is_traceable_wrapper_subclass(value):
        names, context = value.__tensor_flatten__()
        parts = {name: _outline(getattr(value, name), f"{path}:{name}", tensors) for name in names}
        return {_SUBCLASS: _name_of(type(value)), "parts": parts, "context": context, "shape": tuple(value.shape)}
    if isinstance(value, Tensor):
        if not value.ndim:
            return value.detach()
        tensors[path] = value.detach() if value.requires_grad else value
        return {_TENSOR: path}
    if type(value) is dict:
        return {key: _outline(item, f"{path}:{key}", tensors) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_outline(item, f"{path}:{index}", tensors) for index, item in enumerate(value))
    kind = type(value)
    if kind.__module__.partition(".")[0] in trusted_libraries and _is_record(kind):
        fields = value.name if isinstance(value, Enum) else _outline(vars(value), path, tensors)
        return {_OBJECT: [kind.__module__, kind.__qualname__], "parts": fields}
    return value


def _is_record(kind: Any) -> bool:
    """Whether an instance is nothing but its attributes, or a member of an enumeration."""
    is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__slots__")
    return isinstance(kind, type) and (is_plain or issubclass(kind, Enum))


def _rebuild(value: Any, tensors: dict[str, Tensor], counters_on: torch.device | None) -> Any:
    if isinstance(value, Tensor):
        return value.to(counters_on or value.device, copy=True)
    if type(value) in (list, tuple):
        return type(value)(_rebuild(item, tensors, counters_on) for item in value)
    if type(value) is not dict:
        return value
    if _TENSOR in value:
        return tensors.pop(value[_TENSOR])
    if _OBJECT in value:
        if issubclass(kind := _record_named(*value[_OBJECT]), Enum):
            return kind[value["parts"]]
        made = object.__new__(kind)
        vars(made).update(_rebuild(value["parts"], tensors, counters_on))
        return made
    if _SUBCLASS in value:
        parts, shape = _rebuild(value["parts"], tensors, counters_on), tuple(value["shape"])
        strides = torch.empty(shape, device="meta").stride()
        return _subclass_named(value[_SUBCLASS]).__tensor_unflatten__(parts, value["context"], shape, strides)
    return {key: _rebuild(item, tensors, counters_on) for key, item in value.items()}


def _name_of(kind: type) -> str:
    """Without the modules within its library, between which a class may move."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__qualname__}"


def _record_named(module: str, name: str) -> Any:
    kind: Any = getattr(sys.modules.get(module), name, None) if module.partition(".")[0] in trusted_libraries else None
    if not _is_record(kind) or kind.__module__ != module:
        raise ShardwiseError(
            f"The optimizer's state has a {module}.{name}. Build the same optimizer, and pass it to "
            "shardwise.per_tensor before you load."
        )
    return kind


def _subclass_named(name: str) -> Any:
    """The name may come from a file, so nothing is imported for it."""
    for kind in _descendants(Tensor):
        if _name_of(kind) == name:
            return kind
    raise ShardwiseError(f"The optimizer's state has a {name}, which this program lacks. Build the same optimizer.")


def _descendants(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
