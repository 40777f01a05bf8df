"""A store's items under Shardwise's names."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from shardwise.checkpoint.formats.dcp.sidecar import ItemRef, plain_name
from shardwise.checkpoint.formats.dcp.store import Store
from shardwise.checkpoint.schema import plain
from shardwise.checkpoint.schema.contents import Key, Metadata, Plain, Spec
from shardwise.layout.boxes import Box


@dataclass
class StoreReader:
    store: Store
    metadata: Metadata
    refs: dict[Key, ItemRef]
    read_plain: Callable[[], Plain]

    @classmethod
    def from_sidecar(cls, store: Store) -> "StoreReader":
        """For a save of ours, which says itself what its items are."""
        assert store.sidecar and store.token
        sidecar, plain_file = store.sidecar, plain_name(store.token)

        def read_plain() -> Plain:
            store.verify_unreferenced()
            return plain.decode(store.read_file(plain_file), str(store.folder / plain_file))

        return cls(store, sidecar.metadata, sidecar.refs, read_plain)

    def add(self, key: Key, ref: ItemRef, model_dtype: torch.dtype | None = None) -> None:
        item = self.store.index.tensors[ref.item]
        self.metadata.specs[key] = Spec(torch.Size(item.shape[len(ref.position) :]), item.dtype, (), model_dtype)
        self.refs[key] = ref

    def plain(self) -> Plain:
        return self.read_plain()

    def expect(self, ranges: Iterable[tuple[Key, int, int]], *, twice: bool) -> None:
        placed = ((*self._first_element(key), start, stop) for key, start, stop in ranges)
        self.store.expect(((item, first + start, first + stop) for item, first, start, stop in placed), twice=twice)

    def verify(self, key: Key, start: int, stop: int) -> None:
        if start < stop:
            item, first = self._first_element(key)
            self.store.verify(item, first + start, first + stop)

    def read(self, key: Key, start: int, out: torch.Tensor) -> None:
        if out.numel():
            item, first = self._first_element(key)
            self.store.read(item, first + start, out)

    def close(self) -> None:
        self.store.close()

    def _first_element(self, key: Key) -> tuple[str, int]:
        item, position = self.refs[key]
        stack = self.store.index.tensors[item].shape[: len(position)]
        return item, Box(position, (1,) * len(position)).span(stack)[0] * self.metadata.specs[key].numel
