"""The ways to write a reward function, told apart by its parameters' names, and what each way is given."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.grpo.episodes import Episode
from shardwise.grpo.user_code import UserFunction
from shardwise.train.data import Prompt
from shardwise.train.data.cells import deserialized, is_empty
from shardwise.train.data.columns import column_name
from shardwise.train.data.rows import listed, quoted

FORMS = (
    "Write it as f(prompt, completion), as TRL's f(prompts, completions, **kwargs), or as verl's "
    "f(data_source, solution_str, ground_truth, extra_info)."
)
_Kind = inspect.Parameter


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' class that has a meaning here. Asking for more is an error, not a wrong number."""

    global_step: int
    max_steps: int
    epoch: float
    is_world_process_zero: bool


class RewardForm(ABC):
    is_batched = False
    """Whether one call scores all of a rank's episodes, and returns a list."""
    may_abstain = False
    """Whether None or NaN says that the function does not apply to an episode."""

    def __init__(self, user: UserFunction, parameters: list[inspect.Parameter]) -> None:
        self.user = user
        self._takes_all = any(each.kind is _Kind.VAR_KEYWORD for each in parameters)
        self._named = [each for each in parameters if each.kind not in (_Kind.VAR_KEYWORD, _Kind.VAR_POSITIONAL)]

    @abstractmethod
    def check(self, prompt: Prompt) -> None:
        """Raise unless the row has all that the function asks for."""

    @abstractmethod
    def bind(self, episodes: Sequence[Episode], trainer: Mapping[str, Any]) -> Callable[[], Any]:
        """The call that scores these: one, unless the form is batched. `trainer` has TRL's other keywords."""

    def _bound(self, offered: Mapping[str, Any], on_request: Mapping[str, Any]) -> Callable[[], Any]:
        """`**kwargs` gets what is `offered`. What is `on_request` goes only to a parameter of its name."""
        known, named = {**on_request, **offered}, dict(offered) if self._takes_all else {}
        for each in self._named:
            named[each.name] = known.get(each.name, known.get(column_name(each.name), each.default))
        positional = [named.pop(each.name) for each in self._named if each.kind is _Kind.POSITIONAL_ONLY]
        return partial(self.user.function, *positional, **named)

    def _lacking(self, available: Collection[str]) -> str | None:
        required = (each.name for each in self._named if each.default is each.empty)
        return next((name for name in required if column_name(name) not in available), None)


class OwnForm(RewardForm):
    def check(self, prompt: Prompt) -> None:
        if name := self._lacking({*prompt.columns, "prompt", "completion", "row", "completion_messages"}):
            raise prompt.origin.error(
                f"the reward function {self.user.name} asks for `{name}`, and this row has only "
                f"{listed(prompt.columns)}. Add that column, or give the parameter a default."
            )

    def bind(self, episodes: Sequence[Episode], trainer: Mapping[str, Any]) -> Callable[[], Any]:
        (episode,) = episodes
        self.check(episode.prompt)
        columns, content, messages = deepcopy((episode.prompt.columns, episode.prompt.content, episode.messages))
        offered = {**columns, "prompt": content, "completion": episode.last_turn}
        offered.pop("row", None)
        return self._bound(offered, {"row": columns, "completion_messages": messages})


class TrlForm(RewardForm):
    """A column that only other rows have is None, as it is in a `datasets.Dataset`."""

    is_batched = may_abstain = True
    names = frozenset({"prompts", "completions", "completion_ids"})

    def check(self, prompt: Prompt) -> None:
        columns = self._columns([prompt])
        if name := self._lacking({*columns, *self.names, "trainer_state", "log_extra", "log_metric"}):
            raise ShardwiseError(
                f"The reward function {self.user.name} asks for `{name}`, and no row has such a column for it. "
                f"They have {listed(columns) or 'only prompts'}. Add the column, or give the parameter a default. "
                f"If it is not meant to score a list of completions: {FORMS}"
            )

    def bind(self, episodes: Sequence[Episode], trainer: Mapping[str, Any]) -> Callable[[], Any]:
        prompts = [episode.prompt for episode in episodes]
        self.check(prompts[0])
        offered = {}
        for name, spelling in self._columns(prompts).items():
            offered[name] = offered[spelling] = [deepcopy(prompt.columns.get(name)) for prompt in prompts]
        offered["prompts"] = [deepcopy(prompt.content) for prompt in prompts]
        offered["completions"] = [
            deepcopy(episode.messages) if isinstance(episode.prompt.content, list) else episode.text
            for episode in episodes
        ]
        offered["completion_ids"] = [episode.completion_ids for episode in episodes]
        return self._bound({**offered, **trainer}, {})

    @staticmethod
    def _columns(prompts: list[Prompt]) -> dict[str, str]:
        spellings = {name: name for prompt in prompts for name in prompt.columns} | dict(prompts[0].spellings)
        return {name: spelling for name, spelling in spellings.items() if name not in ("prompt", "completion")}


class VerlForm(RewardForm):
    """Other parameters keep their defaults, whatever columns there are."""

    names: tuple[str, ...] = ("data_source", "solution_str", "ground_truth", "extra_info")

    def check(self, prompt: Prompt) -> None:
        if name := self._lacking(self.names):
            raise ShardwiseError(
                f"The reward function {self.user.name} asks for `{name}`, and one in verl's form gets only "
                f"{listed(self.names)}. Give the parameter a default, or a value with functools.partial."
            )
        self._from_row(prompt)

    def bind(self, episodes: Sequence[Episode], trainer: Mapping[str, Any]) -> Callable[[], Any]:
        self.check(episodes[0].prompt)
        rows = []
        for episode in episodes:
            source, truth, extra = deepcopy(self._from_row(episode.prompt))
            # verl counts the prompt, the model's turns, and each set of results between those.
            rows.append(
                (source, episode.text, truth, extra | {"num_turns": 2 * episode.turns, "rollout_reward_scores": {}})
            )
        values = map(list, zip(*rows, strict=True)) if self.is_batched else rows[0]
        return self._bound(dict(zip(self.names, values, strict=True)), {})

    def _from_row(self, prompt: Prompt) -> tuple[Any, Any, dict[str, Any]]:
        columns, (source_name, _, truth_name, _) = prompt.columns, self.names
        judged = self._object(prompt, "reward_model")
        judged = judged if "ground_truth" in judged else columns
        asked = {each.name: each.default for each in self._named}
        for name, key, holder, where in (
            (source_name, "data_source", columns, "a column `data_source`"),
            (truth_name, "ground_truth", judged, "`ground_truth`, in the column `reward_model` or as a column"),
        ):
            if key not in holder and asked.get(name) is _Kind.empty:
                raise prompt.origin.error(
                    f"the reward function {self.user.name} asks for `{name}`, and this row has only "
                    f"{listed(columns)}. Add {where}, or give the parameter a default."
                )
        source = columns.get("data_source", asked.get(source_name))
        return source, judged.get("ground_truth", asked.get(truth_name)), self._object(prompt, "extra_info")

    @staticmethod
    def _object(prompt: Prompt, column: str) -> dict[str, Any]:
        """A table's cell holds it as text."""
        value = {} if is_empty(cell := prompt.columns.get(column)) else deserialized(prompt.origin, column, cell)
        if not isinstance(value, dict):
            raise prompt.origin.error(f'`{column}` is {quoted(value)}. Write it as an object: {{"name": "value"}}')
        return value


class BatchedVerlForm(VerlForm):
    is_batched = True
    names = ("data_sources", "solution_strs", "ground_truths", "extra_infos")


def form_of(user: UserFunction) -> RewardForm:
    try:
        parameters = list(inspect.signature(user.function).parameters.values())
    except ValueError:
        parameters = []
    names = {each.name for each in parameters if each.kind not in (_Kind.VAR_KEYWORD, _Kind.VAR_POSITIONAL)}
    for name, form in (("completion", OwnForm), ("solution_str", VerlForm), ("solution_strs", BatchedVerlForm)):
        if name in names:
            return form(user, parameters)
    if names & TrlForm.names or any(each.kind is _Kind.VAR_KEYWORD for each in parameters):
        return TrlForm(user, parameters)
    raise ShardwiseError(
        f"The reward function {user.name} has no parameter named `completion`, `completions` or `solution_str`, and "
        f"its arguments are given by name. {FORMS}"
    )
