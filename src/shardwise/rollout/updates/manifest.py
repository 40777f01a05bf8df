"""What a version's files hold, and their names."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardwise.errors import ShardwiseError
from shardwise.rollout.updates.recipes import Recipe, Recipes

FORMAT = 1
"""Trainer and server must have the same. These files outlive no job, so there is no older one to read."""


class Label(NamedTuple):
    """A version's name, on a server and in `via`. A restarted trainer counts from 1 again, under a new `run`."""

    run: str
    version: int

    def __str__(self) -> str:
        return f"weights-{self.run}-{self.version}"

    @classmethod
    def parse(cls, text: str) -> "Label | None":
        """From a label, or from the name of one of its files."""
        found = re.fullmatch(r"weights-([0-9a-f]{16})-(\d+)(\.json|\.rank\d+)?", text)
        return cls(found[1], int(found[2])) if found else None


class Range(NamedTuple):
    """Elements `[start, stop)` of a flattened tensor. A rank's ranges follow one another in its file."""

    tensor: str
    start: int
    stop: int
    size: int
    """Its bytes in the file: none if it is unchanged, fewer than its values take if they are changes, else those."""
    checksum: int
    """Of its values in this version, however they were sent."""


class Spec(NamedTuple):
    dtype: str
    shape: Sequence[int]


@dataclass(frozen=True)
class Manifest:
    """It is written last, and lists every range, so each version is checked in full."""

    tensors: dict[str, Spec]
    recipes: Recipes
    ranges: list[list[Range]]
    """By rank."""

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Manifest":
        fields = json.loads(data)
        return cls(
            {name: Spec(*spec) for name, spec in fields["tensors"].items()},
            {name: Recipe(*recipe) for name, recipe in fields["recipes"].items()},
            [[Range(*each) for each in own] for own in fields["ranges"]],
        )

    def require_coverage(self) -> None:
        """Raise unless each element of each tensor is in exactly one range."""
        bounds = defaultdict(list)
        for each in (each for own in self.ranges for each in own):
            bounds[each.tensor].append((each.start, each.stop))
        for name, spec in self.tensors.items():
            own = sorted(bounds[name])
            if [0, *(stop for _, stop in own)] != [*(start for start, _ in own), math.prod(spec.shape)]:
                raise ShardwiseError(f"The ranks' parts of {name} do not make up the whole tensor.")
