"""The elements in which two arrays differ, as bytes: the 16-bit distances between them, and then their new values."""

import numpy as np
import torch
from torch import Tensor

_DISTANCE = np.dtype("<u2")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits_of(values: Tensor) -> np.ndarray:
    """Integers compare exactly, where floats would miss the sign of a zero and find every NaN changed."""
    return values.view(_INTEGERS[values.dtype.itemsize]).numpy()


def encode(old: np.ndarray, new: np.ndarray) -> bytes | None:
    """None if `new` itself is no longer."""
    differs = old != new
    if not differs.any():
        return b""
    differs[:: np.iinfo(_DISTANCE).max] = True  # These are sent even if unchanged, so that every distance fits.
    if np.count_nonzero(differs) * (_DISTANCE.itemsize + new.itemsize) >= new.nbytes:
        return None
    places = np.flatnonzero(differs)
    return np.diff(places, prepend=0).astype(_DISTANCE).tobytes() + new[places].tobytes()


def apply(changes: bytes, old: np.ndarray) -> None:
    count = len(changes) // (_DISTANCE.itemsize + old.itemsize)
    places = np.frombuffer(changes, _DISTANCE, count).cumsum(dtype=np.int64)
    # Damaged distances may lead past the end. The caller's checksum reports that, like any other damage.
    old.put(places, np.frombuffer(changes, old.dtype, count, count * _DISTANCE.itemsize), mode="clip")
