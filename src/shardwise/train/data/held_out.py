"""Which part of the data is kept from training, to evaluate on."""

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.train.data.rows import Origin
from shardwise.train.data_source import DataSource, Sources


def check_held_out(eval_source: Sources | None, eval_fraction: float) -> None:
    if not 0 <= eval_fraction < 1:
        raise ShardwiseError(f"The held-out fraction is {eval_fraction}. It must be at least 0 and less than 1.")
    if eval_source and eval_fraction:
        raise ShardwiseError("Give either held-out data or a fraction to hold out, not both.")


def choose_held_out(name: str, samples: int, fraction: float, seed: int, *, if_one: str) -> np.ndarray:
    """A mask over the samples of one source. `if_one` is the error for a source that has only one."""
    chosen = np.zeros(samples, dtype=bool)
    if fraction:
        if samples < 2:
            raise Origin(name).error(if_one)
        count = min(max(round(samples * fraction), 1), samples - 1)
        # NumPy keeps this generator's stream the same in every version, so a resumed run gets the same split.
        chosen[np.random.RandomState(seed % 2**32).permutation(samples)[:count]] = True
    return chosen


def distinct_names(sources: tuple[DataSource, ...]) -> list[str]:
    """One file may be given twice, with other columns."""
    paths = [source.path for source in sources]
    return [path if paths.count(path) == 1 else f"{path} ({number})" for number, path in enumerate(paths, 1)]
