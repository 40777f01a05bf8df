"""What stands for a folder's tensors in the dict that passes between a strategy and its checkpoint plugin."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from shardwise.checkpoint import Loaded, formats
from shardwise.checkpoint.live import Statefuls, load_with, open_folder, state_dicts
from shardwise.checkpoint.offline import open_checkpoint, plain_of, read_full_tensor
from shardwise.checkpoint.schema import MODEL, Key, Metadata
from shardwise.object_store import AnyPath

LIVE, SAVED = "shardwise_live", "shardwise_saved"
"""The keys of the two."""


class Saved:
    """A checkpoint folder whose tensors have not been read."""

    def __init__(self, path: AnyPath) -> None:
        cleanup = ExitStack()
        weakref.finalize(self, cleanup.close)
        self.path, self._opened = path, cleanup.enter_context(open_checkpoint(path))
        self.metadata, self.plain = self._opened.reader.metadata, plain_of(self._opened)
        self.keeps_reads = True
        """A tensor that has been read stays in memory, as whoever read it may have edited it."""

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """For a reader that edits nothing, and so needs only one tensor in memory at a time."""
        self.keeps_reads = False
        try:
            yield
        finally:
            self.keeps_reads = True

    def read(self, key: Key) -> Tensor:
        return read_full_tensor(self._opened, key).view(self.metadata.specs[key].shape)

    def read_all(self) -> dict[str, Any]:
        """The dict that a single file would hold."""
        states = state_dicts(self.metadata, self.plain, partial(read_full_tensor, self._opened))
        return formats.as_lightning(states, self.plain.extra)

    def model_state(self) -> dict[str, Any]:
        """The first model's `state_dict`, with a `StoredTensor` for each tensor."""
        state: dict[str, Any] = {}
        for key, spec in self.metadata.specs.items():
            if key.section == MODEL:
                state |= dict.fromkeys((key.name, *spec.aliases), StoredTensor(self, key))
        extra_states = ((*name.partition(":")[::2], value) for name, value in self.plain.objects.items())
        return state | {name: value for section, name, value in extra_states if section == MODEL and name}


class StoredTensor(Tensor):
    """A whole tensor that is read from its folder when it is used. So a hook pays only for those that it touches."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    _saved: Saved
    _key: Key
    kept: Tensor | None = None

    def __new__(cls, saved: Saved, key: Key) -> "StoredTensor":
        spec = saved.metadata.specs[key]
        tensor: Any = Tensor._make_wrapper_subclass(cls, spec.shape, dtype=spec.dtype, device=torch.device("cpu"))
        tensor._saved, tensor._key = saved, key
        return tensor

    def read(self) -> Tensor:
        values = self._saved.read(self._key) if self.kept is None else self.kept
        if self._saved.keeps_reads:
            self.kept = values
        return values

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def numpy(self, **kwargs: Any) -> Any:
        return self.read().numpy(**kwargs)

    def tolist(self) -> Any:
        return self.read().tolist()


@dataclass(frozen=True)
class Live:
    """The arguments of `shardwise.save` or `load`."""

    model: nn.Module | None
    """None to load only from the sections in `state`."""
    optimizers: list[Optimizer]
    state: dict[str, Any] = field(default_factory=dict)
    kept: dict[str, Collection[str]] = field(default_factory=dict)
    """By section, the only names to save of a model."""

    def statefuls(self) -> Statefuls:
        statefuls = Statefuls(self._main(), self.optimizers, self.state)
        for section, names in self.kept.items():
            listed = statefuls.models[section]
            pieces = [piece for piece in listed.pieces if any(name in names for name in piece.names)]
            buffers = {name: buffer for name, buffer in listed.buffers.items() if name in names}
            statefuls.models[section] = replace(listed, pieces=pieces, buffers=buffers)
        return statefuls

    def load(self, path: Any, *, strict: bool, weights: bool = True) -> Loaded:
        """Collective. Without `weights`, the model only names the optimizers' parameters."""

        def open_reader(folder: AnyPath, statefuls: Statefuls) -> formats.Reader:
            reader = open_folder(folder, statefuls)
            if self.model is None or not weights:
                specs = reader.metadata.specs
                reader.metadata = Metadata({key: spec for key, spec in specs.items() if key.section != MODEL})
            return reader

        return load_with(open_reader, path, self._main(), self.optimizers, state=self.state, strict=strict)

    def _main(self) -> nn.Module:
        return nn.Module() if self.model is None else self.model
