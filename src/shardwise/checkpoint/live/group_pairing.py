"""Gives live parameter groups their options from a checkpoint that does not say which parameters a group has."""

import warnings

from shardwise.checkpoint.live.statefuls import Statefuls
from shardwise.checkpoint.schema.unlisted_groups import Options, differing_options, pair
from shardwise.errors import CheckpointError
from shardwise.terminal import first_few


def saved_options(
    statefuls: Statefuls, section: str, live: list[Options], saved: list[Options], strict: bool
) -> list[Options] | None:
    """The options for each of `live`. If they cannot be told, an error, or None unless `strict`."""
    paired = pair(live, saved)
    if paired is None and strict:
        keys = differing_options(saved)
        raise CheckpointError(
            f"{section} was saved with the groups {_listed(saved, keys)}, and this one has {_listed(live, keys)}. "
            "Megatron does not record which parameters a group has, so groups are paired by those options. Build the "
            "same groups (by default, Megatron's biases and other vectors have no weight decay), or pass strict=False "
            "to keep your values of those options."
        )
    if paired and len({not options.get("weight_decay") for options in paired}) > 1:
        _warn_of_unusual_decay(statefuls, section, live, paired)
    return paired


def _warn_of_unusual_decay(statefuls: Statefuls, section: str, live: list[Options], paired: list[Options]) -> None:
    """Only a warning, as a Megatron program may replace the rule, and its checkpoint does not show that."""
    unusual = []
    for group, options in zip(live, paired, strict=True):
        for param in group["params"]:
            owned = statefuls.owner(param, section)
            is_exempt = len(owned.piece.shape) == 1 or owned.names[0].endswith(".bias")
            if param.requires_grad and is_exempt == bool(options.get("weight_decay")):
                unusual.append(owned.names[0])
    if unusual:
        warnings.warn(
            f"By default Megatron decays all parameters but biases and other vectors. {section} does otherwise with "
            f"{first_few(unusual)}. The checkpoint "
            "does not say which were decayed, so your grouping stays: check that it is the saved run's.",
            stacklevel=2,
        )


def _listed(groups: list[Options], keys: list[str]) -> str:
    return ", ".join(dict.fromkeys(str({key: group[key] for key in keys if key in group}) for group in groups))
