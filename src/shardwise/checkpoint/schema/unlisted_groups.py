"""An optimizer's groups, from a checkpoint that has their options but does not list their parameters.

A reader gives them as one group, with all the parameters, the options that all groups share, and `UNLISTED`. That
survives a conversion to any format, and `load` pairs the live groups with the saved ones by their options.
"""

from collections.abc import Iterator
from typing import Any

Options = dict[str, Any]

UNLISTED = "unlisted_groups"
"""The option that holds each saved group's options."""
UPDATE_OPTIONS = ("lr", "max_lr", "weight_decay", "betas", "eps", "momentum")
"""Groups that agree in these get the same updates."""


def as_one_group(groups: list[Options], names: list[str]) -> Options:
    distinct = list({repr(sorted(group.items(), key=str)): group for group in groups}.values())
    return shared_options(distinct) | {"params": names} | ({UNLISTED: distinct} if len(distinct) > 1 else {})


def unlisted_in(groups: list[Options]) -> list[Options]:
    return groups[0].get(UNLISTED, []) if groups else []


def shared_options(groups: list[Options]) -> Options:
    return {key: value for key, value in groups[0].items() if not _differ_in(groups, key)}


def differing_options(groups: list[Options]) -> list[str]:
    """Those that bear on the update."""
    return [key for key in UPDATE_OPTIONS if _differ_in(groups, key)]


def pair(live: list[Options], saved: list[Options]) -> list[Options] | None:
    """The saved options of each live group. None if one could be either of two, or if a saved group is left over."""
    found = [list(_like(group, saved)) for group in live]
    if not all(found) or any(map(differing_options, found)):
        return None
    if not all(any(not differing_options([group, alike[0]]) for alike in found) for group in saved):
        return None
    if len({not group.get("weight_decay") for group in live}) > 1:
        # Megatron's scheduler is what applies `wd_mult`. With no scheduler, nothing else tells its groups apart.
        found = [
            [each for each in alike if (not each.get("wd_mult")) == (not group.get("weight_decay"))] or alike
            for group, alike in zip(live, found, strict=True)
        ]
    return [shared_options(alike) for alike in found]


def _like(live: Options, saved: list[Options]) -> Iterator[Options]:
    """The saved groups that agree with `live` in all that the saved ones differ in."""
    differing = differing_options(saved)
    decays = {float(group.get("weight_decay") or 0) for group in saved}

    def agrees(group: Options, key: str) -> bool:
        if key in ("lr", "max_lr"):  # Either side may be anywhere on its schedule.
            if "max_lr" in differing and _peak(live) in map(_peak, saved):
                return _peak(live) == _peak(group)
            return _same(live.get("lr"), group.get("lr"))
        if key == "weight_decay" and len(decays - {0.0}) == 1:
            return bool(live.get(key)) == bool(group.get(key))
        return key not in group or _same(live.get(key), group[key])

    return (group for group in saved if all(agrees(group, key) for key in differing))


def _peak(group: Options) -> float | None:
    return next((float(group[key]) for key in ("max_lr", "initial_lr", "lr") if group.get(key) is not None), None)


def _differ_in(groups: list[Options], key: str) -> bool:
    return not all(
        (key in group) == (key in groups[0]) and _same(group.get(key), groups[0].get(key)) for group in groups
    )


def _same(first: Any, second: Any) -> bool:
    """A rate may be a tensor, and betas a list or a tuple."""
    return bool(_comparable(first) == _comparable(second))


def _comparable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_comparable(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value
