"""The random numbers of generation: one stream for each group, apart from the trainer's."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
import xxhash

from shardwise.errors import ShardwiseError
from shardwise.rollout.group import EngineGroup


@dataclass
class SeedStream:
    """Each seed is a hash of the group and a count. So the state is the same for all groups, at any world size."""

    seed: int
    entries: int = 0
    calls: int = 0

    def next_seed(self, group: EngineGroup) -> int:
        """For one call of `generate`. There is room to add the index of a completion."""
        self.calls += 1
        return _hash(self.seed, group.host_group.ranks[0], "call", self.calls)

    @contextmanager
    def entered(self, group: EngineGroup) -> Iterator[None]:
        """Put torch's own generators on the group's stream, for engines and code that draw from those."""
        self.entries += 1
        seed = group.host_group.exchange(_hash(self.seed, group.host_group.ranks[0], "entry", self.entries))[0]
        with preserving_generators(group.device):
            torch.default_generator.manual_seed(seed)
            if group.device.type == "cuda":
                with torch.cuda.device(group.device):
                    torch.cuda.manual_seed(seed)
            yield

    @classmethod
    def from_state(cls, state: Any) -> "SeedStream":
        keys = asdict(cls(0)).keys()
        if not isinstance(state, Mapping) or state.keys() != keys or any(type(state[key]) is not int for key in keys):
            raise ShardwiseError(f"This is not a Rollout's state_dict, which has the whole numbers {', '.join(keys)}.")
        return cls(**state)


def preserving_generators(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def _hash(*parts: int | str) -> int:
    return xxhash.xxh64_intdigest(repr(parts).encode()) >> 2
