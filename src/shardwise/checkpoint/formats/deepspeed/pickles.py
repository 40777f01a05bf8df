"""The pickle in a `torch.save` archive, as plain data in which each tensor is only a note of where it lies.

Every class and function that the pickle names becomes a stand-in, so nothing runs, not even torch's own code. The few
that have a plain meaning get it afterwards.
"""

import io
import math
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch

from shardwise.checkpoint.formats.stand_ins import DTYPES, StandIn, check_memo, counts, leaves, stand_in

_STORAGES = {
    "torch.FloatStorage": torch.float32,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.HalfStorage": torch.float16,
    "torch.DoubleStorage": torch.float64,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
}


@dataclass(frozen=True)
class SavedTensor:
    """Two that are equal were one tensor in the program that saved."""

    storage: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def reach(self) -> int:
        """How many stored elements there are from its first to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if self.numel else 0

    @property
    def is_contiguous(self) -> bool:
        return torch.empty_strided(self.shape, self.strides, device="meta").is_contiguous()


@dataclass(frozen=True)
class Unknown:
    """What the pickle made with a class or function that has no plain meaning."""

    name: str


class _Record(StandIn):
    """Also takes what a pickle does to a subclass of dict or list, and to a method."""

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("entries", {})[key] = value

    def extend(self, items: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> "_Record":
        return self


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if full_name == "collections.OrderedDict":
            return OrderedDict
        return DTYPES.get(full_name) or stand_in(full_name, _Record)

    def persistent_load(self, identity: Any) -> Any:
        _, kind, key, _, _ = identity
        return kind.__name__, str(key)


def decode(data: bytes) -> Any:
    """Raises `ValueError`, among others, if the pickle is damaged."""
    check_memo(data)
    return _Translation().of(_Unpickler(io.BytesIO(data)).load())


def unknown_in(value: Any) -> str | None:
    return next((leaf.name for leaf in leaves(value) if isinstance(leaf, Unknown)), None)


def with_tensors(value: Any, read: Callable[[SavedTensor], torch.Tensor]) -> Any:
    """A copy of decoded data, with its tensors read."""
    done: dict[int, Any] = {}

    def copy(item: Any) -> Any:
        if id(item) not in done:
            if isinstance(item, dict):
                done[id(item)] = type(item)({key: copy(child) for key, child in item.items()})
            elif isinstance(item, list | tuple | set):
                done[id(item)] = type(item)(map(copy, item))
            else:
                done[id(item)] = read(item) if isinstance(item, SavedTensor) else item
        return done[id(item)]

    return copy(value)


class _Translation:
    def __init__(self) -> None:
        self._done: dict[int, tuple[Any, Any]] = {}  # Each original is kept, so that no other takes its id.

    def of(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str | bytes | torch.dtype):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, Unknown("an object that contains itself")
            self._done[id(value)] = value, self._translate(value)
        return self._done[id(value)][1]

    def _translate(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._key(key): self.of(child) for key, child in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.of, value))
        if isinstance(value, _Record):
            return self._object(type(value).__name__, value)
        return Unknown(value.__name__ if isinstance(value, type) else type(value).__name__)

    def _key(self, value: Any) -> Any:
        key = self.of(value)
        return Unknown(type(value).__name__) if isinstance(key, dict | list | set) else key

    def _object(self, name: str, record: _Record) -> Any:
        match name, record.arguments:
            case "torch._utils._rebuild_tensor_v2", ((kind, key), *view, _, _) if kind in _STORAGES:
                return self._tensor(key, _STORAGES[kind], *view)
            case "torch._utils._rebuild_tensor_v3", ((_, key), *view, _, _, torch.dtype() as dtype):
                return self._tensor(key, dtype, *view)
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", (data, *_):
                return self.of(data)
            case "torch._tensor._rebuild_from_type_v2", (rebuild, kind, arguments, _):
                # A plain tensor with attributes, such as the `ds_id` of a partition.
                return self.of(rebuild(*arguments) if kind.__name__ == "torch.Tensor" else kind)
            case "torch.Size", (sizes,):
                return counts(sizes)
            case "_codecs.encode", (str() as text, "latin1"):
                return text.encode("latin1")
            case "builtins.bytes", ():
                return b""
            case "builtins.set", (list() as items,):
                return set(map(self._key, items))
            case "collections.Counter", (dict() as entries,):
                return Counter(self.of(entries))
            case "collections.defaultdict", _:
                return self.of(vars(record).get("entries", {}))
            case "numpy.core.multiarray.scalar" | "numpy._core.multiarray.scalar", (_Record() as dtype, data):
                if dtype.arguments[0] in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1"):
                    return np.frombuffer(self.of(data), dtype.arguments[0]).item()
            case "pathlib.PosixPath" | "pathlib._local.PosixPath", parts:
                return str(PurePosixPath(*parts))
            case "torch.device", parts:
                return ":".join(map(str, self.of(parts)))
            case "deepspeed.runtime.zero.config.ZeroStageEnum", (int() as stage,):
                return stage
            case "builtins.getattr", (type() as owner, str() as member) if owner.__name__.endswith(".ZeroStageEnum"):
                return ("disabled", "optimizer_states", "gradients", "weights").index(member)  # Early Python 3.11.
        if name in ("argparse.Namespace", "types.SimpleNamespace") or name.startswith("deepspeed."):
            return self.of(record.state) if isinstance(record.state, dict) else Unknown(name)
        return Unknown(name)

    def _tensor(self, key: str, dtype: torch.dtype, *view: Any) -> SavedTensor | Unknown:
        if len(view) != 3:
            return Unknown("a conjugated or negated tensor")
        offset, shape, strides = self.of(view)
        return SavedTensor(key, dtype, counts([offset])[0], counts(shape), counts(strides))
