"""What `shard(ignore=...)` leaves to each rank: finding where it differs, and reading a rank's own back."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from shardwise.checkpoint.formats import Reader, announce
from shardwise.checkpoint.live.statefuls import Statefuls
from shardwise.checkpoint.schema.contents import Key, Plain, bytes_of, checksum
from shardwise.checkpoint.schema.rank_names import parse_rank_name, shared_name, with_aliases
from shardwise.comm import HostGroup
from shardwise.engine import ShardedState
from shardwise.errors import ShardwiseError


def digest_of(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} {checksum(bytes_of(tensor.detach().cpu().contiguous()))}"


def differing(host_group: HostGroup, digests: dict[str, str]) -> list[str]:
    """Collective. The names, of rank 0's or this rank's, that some rank lacks or has another digest for."""
    first = json.loads(host_group.broadcast_bytes(json.dumps(digests).encode()))
    differs = np.array([digests.get(name) != digest for name, digest in first.items()], np.uint8)
    differs = host_group.combine(differs, np.maximum, "to compare ignored tensors") if first else differs
    return [name for name, flag in zip(first, differs, strict=True) if flag] + sorted(digests.keys() - first.keys())


def require_equal_ignored(
    host_group: HostGroup,
    states: Iterable[ShardedState],
    consequence: str,
    *,
    buffers: bool = False,
    frozen: bool = False,
) -> None:
    """Collective, for a feature that takes all ranks to have one model.

    Args:
        buffers: Compare the ignored buffers too, and not only the parameters.
        frozen: Refuse an ignored parameter that is trained, as the first step would make it differ.
    """
    tensors = {
        f"{name} of model {index}" if index else name: tensor
        for index, state in enumerate(states)
        for name, tensor in _ignored_tensors(state)
        if buffers or name not in state.buffers
    }
    names = differing(host_group, {name: digest_of(tensor) for name, tensor in tensors.items()})
    with host_group.raise_on_all_ranks():
        for name in names:
            raise ShardwiseError(f"{name} is in shard(ignore=...) and differs between ranks. {consequence}")
        for name in (name for name, tensor in tensors.items() if frozen and tensor.requires_grad):
            raise ShardwiseError(f"{name} is in shard(ignore=...), so each rank trains its own. {consequence}")


def _ignored_tensors(state: ShardedState) -> Iterator[tuple[str, torch.Tensor]]:
    tensors = {piece.names[0]: piece.parameter for piece in state.pieces} | state.buffers
    return ((name, tensor) for name, tensor in tensors.items() if name in state.ignored)


class RankReader:
    """A checkpoint as one rank sees it: its own tensors have their usual names, and the other ranks' are not there.

    That needs as many ranks as saved, and a tensor that is ignored again. Any other keeps its stored name.
    """

    def __init__(self, reader: Reader, statefuls: Statefuls) -> None:
        self._reader, self._statefuls = reader, statefuls
        self._stored: dict[Key, Key] = {}
        self.metadata = replace(reader.metadata, specs={})
        for key, spec in reader.metadata.specs.items():
            if (name := self._name_here(key.section, key.name)) is not None:
                self._stored[key._replace(name=name)] = key
                spec = spec if name == key.name else with_aliases(spec, shared_name)
                self.metadata.specs[key._replace(name=name)] = spec

    def _name_here(self, section: str, stored: str) -> str | None:
        parsed, host_group = parse_rank_name(stored), self._statefuls.host_group
        if parsed is None or parsed[2] != host_group.size:
            return stored
        name, rank, _ = parsed
        return None if rank != host_group.rank else name if (section, name) in self._statefuls.ignored else stored

    def plain(self) -> Plain:
        plain = self._reader.plain()
        for section, data in plain.optimizers.items():
            renamed = ((self._name_here(section, name), state) for name, state in data.scalars.items())
            data.scalars = {name: state for name, state in renamed if name is not None}
        return plain

    def expect(self, ranges: Iterable[tuple[Key, int, int]], *, twice: bool) -> None:
        announce(self._reader, ((self._stored[key], start, stop) for key, start, stop in ranges), twice=twice)

    def verify(self, key: Key, start: int, stop: int) -> None:
        self._reader.verify(self._stored[key], start, stop)

    def read(self, key: Key, start: int, out: torch.Tensor) -> None:
        self._reader.read(self._stored[key], start, out)

    def close(self) -> None:
        self._reader.close()
