"""The user's reward functions: calling them, refusing what they must not return, and adding up their results."""

import json
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardwise.errors import ShardwiseError
from shardwise.grpo.episodes import Episode
from shardwise.grpo.reward_forms import FORMS, RewardForm, TrainerState, form_of
from shardwise.grpo.user_code import Outcome, UserFunction, call_all
from shardwise.terminal import counted
from shardwise.train.data import Prompt
from shardwise.train.data.rows import quoted

_LARGEST: Any = 1e150  # Its square, in a standard deviation, is still finite.


@dataclass(frozen=True)
class Scores:
    """Each list has one entry for each episode, and can travel as JSON. Ranks may differ in the extras they have."""

    totals: list[float]
    """The weighted sum over the functions that gave a number.

    It is NaN if none did. Such an episode must stay out of its group's mean and deviation, and have no advantage.
    """
    figures: dict[str, list[float]]
    """Each function's own results under its name, and the numbers that it adds as NAME/KEY. NaN stands for none."""
    extras: dict[str, list[Any]]
    """What the functions add for a log of samples, as NAME/KEY."""


class Rewards:
    """Making one runs the files."""

    def __init__(self, specs: Sequence[str], weights: Sequence[float] = ()) -> None:
        if weights and len(weights) != len(specs):
            raise ShardwiseError(
                f"--reward-weight is given {counted(len(weights), 'time')}, and --reward "
                f"{counted(len(specs), 'time')}. Give one weight for each function, in their order, or none."
            )
        self._weights = [float(weight) for weight in weights] or [1.0] * len(specs)
        if not all(map(math.isfinite, self._weights)) or not any(self._weights):
            raise ShardwiseError(f"--reward-weight is {self._weights}. Give finite numbers, and not only zeros.")
        functions = [UserFunction("--reward", spec, "score.py:reward") for spec in specs]
        self._forms = list(map(form_of, functions))
        self.names = _names(functions)
        self.identity = ", ".join(
            each.identity if weight == 1 else f"{weight!r} * {each.identity}"
            for each, weight in zip(functions, self._weights, strict=True)
        )

    def check(self, prompt: Prompt) -> None:
        """Raise unless the row has every column that the functions ask for."""
        for form in self._forms:
            form.check(prompt)

    def score(
        self, episodes: Sequence[Episode], *, steps_done: int, total_steps: int, steps_per_epoch: float
    ) -> Scores:
        """It waits for no other rank. The numbers of steps make up TRL's `trainer_state`."""
        is_first = not dist.is_initialized() or dist.get_rank() == 0
        state = TrainerState(steps_done, total_steps, steps_done / steps_per_epoch, is_first)
        sheets = [_Sheet(name, form, episodes) for name, form in zip(self.names, self._forms, strict=True)]
        calls = [(sheet, places) for sheet in sheets for places in sheet.calls()]
        with closing(call_all(sheet.bind(places, state) for sheet, places in calls)) as outcomes:
            for index, outcome in outcomes:
                sheet, places = calls[index]
                sheet.enter(places, outcome)
        table = np.array([sheet.rewards for sheet in sheets])
        totals = np.nansum(table * np.array(self._weights)[:, None], axis=0)
        totals[np.isnan(table).all(axis=0)] = math.nan
        if (np.abs(totals) >= _LARGEST).any():
            raise ShardwiseError(f"The weighted rewards add up to over {_LARGEST}. Lower --reward-weight.")
        figures = {key: values for sheet in sheets for key, values in sheet.figures()}
        return Scores(totals.tolist(), figures, {key: values for sheet in sheets for key, values in sheet.extras()})


class _Sheet:
    """What one function says of a batch of episodes."""

    def __init__(self, name: str, form: RewardForm, episodes: Sequence[Episode]) -> None:
        self._name, self._form, self._episodes = name, form, episodes
        self.rewards = [math.nan] * len(episodes)
        self._added: dict[str, list[Any]] = {}
        self._logged_columns: dict[str, list[Any]] = {}
        self._logged_metrics: dict[str, list[float]] = {}

    def calls(self) -> list[range]:
        """The episodes that each call scores."""
        size = len(self._episodes)
        return [range(size)] if self._form.is_batched and size else [range(at, at + 1) for at in range(size)]

    def bind(self, places: range, state: TrainerState) -> Callable[[], Any]:
        trainer = {"trainer_state": state, "log_extra": self._log_extra, "log_metric": self._log_metric}
        return self._form.bind([self._episodes[at] for at in places], trainer)

    def enter(self, places: range, outcome: Outcome) -> None:
        if outcome.error is not None:
            problem = f"raised {self._form.user.trace(outcome.error)}, for {self._case(places)}."
            raise self._error(problem) from outcome.error
        values = self._listed(outcome.value, places) if self._form.is_batched else [outcome.value]
        for at, value in zip(places, values, strict=True):
            self.rewards[at] = self._reward(at, value)
            for key, added in value.items() if isinstance(value, Mapping) else ():
                if key != "score":
                    self._added.setdefault(str(key), [None] * len(self._episodes))[at] = _unwrapped(added)

    def figures(self) -> Iterator[tuple[str, list[float]]]:
        yield self._name, self.rewards
        for key, values in self._added.items():
            if _are_figures(values):
                yield f"{self._name}/{key}", [float(each) if _is_finite(each) else math.nan for each in values]
        for key, values in self._logged_metrics.items():
            mean = sum(values) / len(values)
            yield f"{self._name}/{key}", [mean if _is_finite(mean) else math.nan] * len(self._episodes)

    def extras(self) -> Iterator[tuple[str, list[Any]]]:
        others = {key: values for key, values in self._added.items() if not _are_figures(values)}
        for key, values in (others | self._logged_columns).items():
            if len(values) != len(self._episodes):
                raise self._error(
                    f"gave log_extra {counted(len(values), 'value')} of {quoted(key)} for "
                    f"{counted(len(self._episodes), 'completion')}. Give one for each."
                )
            yield f"{self._name}/{key}", list(map(_plain, values))

    def _log_extra(self, column: str, values: list[Any]) -> None:
        self._logged_columns.setdefault(str(column), []).extend(values)

    def _log_metric(self, name: str, value: float) -> None:
        self._logged_metrics.setdefault(str(name), []).append(float(value))

    def _listed(self, result: Any, places: range) -> list[Any]:
        if isinstance(result, np.ndarray | torch.Tensor):
            result = result.flatten().tolist() if math.prod(result.shape) == len(places) else result.tolist()
        if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | Set):
            raise self._error(
                f"returned {quoted(repr(result))}, not a list with a reward for each completion. "
                f"If it is meant to score one: {FORMS}"
            )
        try:
            values = list(result)
        except Exception as error:  # A generator runs the user's code only now.
            raise self._error(f"raised {self._form.user.trace(error)}, for {self._case(places)}.") from error
        if len(values) != len(places):
            raise self._error(
                f"returned {counted(len(values), 'reward')} for {counted(len(places), 'completion')}. "
                "It must return one for each, in their order."
            )
        return values

    def _reward(self, at: int, result: Any) -> float:
        value = _unwrapped(result.get("score", result) if isinstance(result, Mapping) else result)
        if self._form.may_abstain and (value is None or (isinstance(value, float) and math.isnan(value))):
            return math.nan
        if not _is_finite(value):
            raise self._error(
                f"returned {quoted(repr(result))} for {self._case(range(at, at + 1))}. It must return one finite "
                'number for any completion, an empty one too, or a dict that has one as "score".'
            )
        return float(value)

    def _case(self, places: range) -> str:
        episode = self._episodes[places[0]]
        if len(places) > 1:
            return f"{len(places)} completions, the first of the prompt at {episode.prompt.origin}"
        return f"the completion {quoted(episode.text)} of the prompt at {episode.prompt.origin}"

    def _error(self, problem: str) -> ShardwiseError:
        return ShardwiseError(f"The reward function {self._name} {problem}")


def _names(functions: list[UserFunction]) -> list[str]:
    """A function's own name or, if another has that too, with as much of its path as tells them apart."""
    places = [(*each.path.resolve().with_suffix("").parts[1:], each.name) for each in functions]
    names = []
    for index, place in enumerate(places):
        others = places[:index] + places[index + 1 :]
        if place in others:
            raise ShardwiseError(f"--reward has {place[-1]} twice. Give it once, with a --reward-weight.")
        length = next(size for size in count(1) if all(other[-size:] != place[-size:] for other in others))
        names.append(".".join(place[-length:]))
    return names


def _unwrapped(value: Any) -> Any:
    is_scalar = isinstance(value, np.ndarray | np.generic | torch.Tensor) and math.prod(value.shape) == 1
    return value.item() if is_scalar else value


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and abs(value) < _LARGEST


def _are_figures(values: list[Any]) -> bool:
    given = [value for value in values if value is not None]
    return bool(given) and all(isinstance(value, numbers.Real) for value in given)


def _plain(value: Any) -> Any:
    try:
        return json.loads(json.dumps(_unwrapped(value), default=str, allow_nan=False))
    except (TypeError, ValueError):
        return str(value)
