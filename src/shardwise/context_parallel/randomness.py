"""Random numbers within a split forward.

What every rank computes whole must be the same on all, be it dropout, a masked patch or a dropped layer. So that code
draws what the group's first rank draws, whatever seeds the others have. Within a split block each rank draws numbers of
its own, which leaves the common ones in step.
"""

import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwise.comm import ParallelGroup


class _State(NamedTuple):
    """A generator's, as an array whose length is the same on all ranks."""

    get: Callable[[], np.ndarray]
    set: Callable[[np.ndarray], Any]


_PYTHON = _State(
    lambda: np.array(random.getstate()[1]), lambda state: random.setstate((3, tuple(state.tolist()), None))
)
# Speech models draw their masks from NumPy.
_NUMPY = _State(
    lambda: np.append(*np.random.get_state()[1:3]),  # type: ignore[index]
    lambda state: np.random.set_state(("MT19937", state[:-1], state[-1])),  # type: ignore[arg-type]
)


@contextmanager
def common_randomness(group: ParallelGroup) -> Iterator[None]:
    """Collective over the group. Afterwards a rank that had a state of its own has it again."""
    with ExitStack() as stack:
        for state in (*map(_state_of, _generators_for(group.device)), _PYTHON, _NUMPY):
            own = state.get()
            if not np.array_equal(first := group.from_first(own, "the start of a forward"), own):
                stack.callback(state.set, own)
                state.set(first)
        yield


@contextmanager
def own_randomness(group: ParallelGroup, place: str) -> Iterator[None]:
    """The seeds follow from the generators' states, so a recomputation, which restores those, draws the same again."""
    with ExitStack() as stack:
        for generator in _generators_for(group.device):
            before = generator.get_state()
            generator.manual_seed(zlib.crc32(before.numpy().tobytes() + f"{place} {group.rank}".encode()))
            stack.callback(_go_back, generator, before, generator.get_state())
        yield


def _go_back(generator: torch.Generator, before: torch.Tensor, fresh: torch.Tensor) -> None:
    """If anything was drawn, the generator moves on by one number, so that the next seed differs."""
    has_drawn = not torch.equal(generator.get_state(), fresh)
    generator.set_state(before)
    if has_drawn:
        torch.rand(1, device=generator.device)


def _generators_for(device: torch.device) -> list[torch.Generator]:
    on_device = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_device]


def _state_of(generator: torch.Generator) -> _State:
    return _State(lambda: generator.get_state().numpy(), lambda state: generator.set_state(torch.from_numpy(state)))
