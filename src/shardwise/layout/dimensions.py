"""The sizes of a job's context, tensor and expert groups."""

from typing import NamedTuple


class Sizes(NamedTuple):
    context: int = 1
    tensor: int = 1
    expert: int = 1

    @property
    def batch(self) -> int:
        """How many neighbouring ranks take one batch."""
        return self.context * self.tensor

    def misfit(self, ranks: int, shards: int) -> str | None:
        """Why these do not fit so many `ranks`, of which each replica has `shards`."""
        if ranks % self.batch:
            return f"Context groups of {self.context} x tensor groups of {self.tensor} do not divide the {ranks} ranks."
        for name, size in (("tensor", self.tensor), ("expert", self.expert)):
            if shards % size:
                return f"The {name} size, {size}, does not divide a replica's {shards} ranks. Choose fewer replicas."
        return None


def fitted_sizes(wanted: Sizes, ranks: int, shards: int) -> Sizes:
    """`wanted`, if it fits. Otherwise a context group grows, as its sequences must still fit, and the others shrink."""
    tensor, expert = (max(each for each in range(1, size + 1) if shards % each == 0) for size in wanted[1:])
    left = ranks // tensor
    return Sizes(next((size for size in range(wanted.context, left) if left % size == 0), left), tensor, expert)
