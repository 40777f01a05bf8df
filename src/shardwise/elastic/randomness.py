"""A rank's random generators, and what a new rank's should be."""

import random
import zlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

RandomState = dict[str, Any]
"""By generator, as plain data."""


def random_state(device: torch.device) -> RandomState:
    kind, keys, *rest = cast(tuple[Any, ...], np.random.get_state())
    state = {"python": random.getstate(), "numpy": [kind, keys.tolist(), *rest], "cpu": torch.get_rng_state()}
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def set_random_state(state: RandomState, device: torch.device) -> None:
    """Generators that `state` lacks stay as they are."""
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(tuple(state["numpy"]))
    if "cpu" in state:
        torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def digests(state: RandomState) -> dict[str, int]:
    return {
        name: zlib.crc32(value.numpy().tobytes() if isinstance(value, torch.Tensor) else repr(value).encode())
        for name, value in state.items()
    }


def common_part(state: RandomState, ranks: Sequence[dict[str, int]]) -> RandomState:
    """The generators of `state` that are equal on all `ranks`, which are given by their `digests`.

    A new rank needs those, as they may draw the global batch. It must not repeat a stream that is one rank's own.
    """
    return {name: value for name, value in state.items() if len({each.get(name) for each in ranks}) == 1}
