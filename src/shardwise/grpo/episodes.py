"""Episodes: what a model does after a prompt, in one turn or, with tools, in several.

An episode only grows at its end. The model's tokens stay as the engine drew them, and the tokens of the tools' results
are put after them, so the trainer scores exactly what was sampled.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from shardwise import comm
from shardwise.grpo.tool_format import ToolFormat, parse_turn
from shardwise.grpo.tools import ToolResult, Tools
from shardwise.grpo.trajectory import Trajectory
from shardwise.rollout import Completion, Rollout
from shardwise.train.data import Prompt
from shardwise.train.data.messages import Message

_MOST_CHARS_PER_TOKEN = 256


@dataclass(frozen=True, eq=False)
class Episode:
    prompt: Prompt
    text: str
    """All that follows the prompt, tools' results included, without special tokens or the last stop token."""
    last_turn: str
    """The end of `text` that the model wrote after the last result. With one turn it is all of it."""
    messages: list[Message]
    """The assistant's and the tools', after the prompt."""
    trajectory: Trajectory
    version: int
    """The oldest of its turns."""
    turns: int = 1
    tool_calls: int = 0
    tool_failures: int = 0

    @property
    def completion_ids(self) -> list[int]:
        """All that follow the prompt."""
        return self.trajectory.ids[len(self.prompt.ids) :].tolist()


def episodes_of(completions: Sequence[Completion], prompts: Sequence[Prompt], tokenizer: Any) -> list[Episode]:
    """Episodes of one turn, from what `Rollout.generate` gave for `prompts`."""
    prompts, episodes = list(prompts), []
    for completion in completions:
        draft = _Draft(prompts[completion.prompt_index], tokenizer, len(completion.tokens))
        draft.add_turn(completion)
        episodes.append(draft.episode())
    return episodes


def run_episodes(
    rollout: Rollout,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    seeds: Sequence[int],
    *,
    tools: Tools | None = None,
    generations: int,
    max_new_tokens: int,
    max_turns: int = 1,
    temperature: float = 1.0,
    top_p: float = 1.0,
    stop_tokens: Sequence[int],
) -> list[Episode]:
    """`generations` episodes for each of this rank's prompts, prompt by prompt. Call it inside `with rollout:`.

    If the rollout's `tp` is above 1 all ranks call it, perhaps with no prompts. Otherwise it waits for no other rank.

    Args:
        seeds: One for each prompt. An episode's draws depend on that and on no other episode.
        max_new_tokens: For all that follows a prompt: the model's turns and the tools' results together.
        max_turns: Of the model. The calls of the last one are not run.
    """
    prompts = list(prompts)
    generate = partial(rollout.generate, temperature=temperature, top_p=top_p, stop_token_ids=stop_tokens)
    ids = [prompt.ids.tolist() for prompt in prompts]
    completions = generate(ids, max_new_tokens=max_new_tokens, n=generations, seeds=seeds)
    if not tools:
        return episodes_of(completions, prompts, tokenizer)

    group = comm.world() if rollout.tp > 1 else None
    agreeing = group.raise_on_all_ranks if group else nullcontext
    with agreeing():
        drafts = []
        for index, completion in enumerate(completions):
            prompt, seed = prompts[completion.prompt_index], int(seeds[completion.prompt_index]) + index % generations
            drafts.append(_Draft(prompt, tokenizer, max_new_tokens, tools.format_for(tokenizer, prompt.options), seed))
    running = drafts
    for turn in range(1, max_turns + 1):
        with agreeing():
            for draft, completion in zip(running, completions, strict=True):
                draft.add_turn(completion)
            running = _answer_calls(running, tools) if turn < max_turns else []
        # One call has one limit, so each episode is drawn as far as the one with most room, and cut to its own.
        # An engine stops at the end of its positions by itself.
        room = max((draft.room for draft in running), default=0)
        if not (room := max(group.exchange(room)) if group else room):
            break
        completions = generate(
            [draft.ids for draft in running], max_new_tokens=room, seeds=[draft.next_seed() for draft in running]
        )
    return [draft.episode() for draft in drafts]


def _answer_calls(drafts: list["_Draft"], tools: Tools) -> list["_Draft"]:
    """Run the calls of all episodes together, and return those that go on."""
    calling = [draft for draft in drafts if draft.calls]
    results = iter(tools.run([call for draft in calling for call in draft.calls]))
    for draft in calling:
        draft.add_results(list(islice(results, len(draft.calls))))
    return [draft for draft in calling if not draft.is_truncated]


class _Draft:
    """An episode that is not over yet."""

    def __init__(
        self, prompt: Prompt, tokenizer: Any, room: int, tool_format: ToolFormat | None = None, seed: int = 0
    ) -> None:
        self._prompt, self._tokenizer, self._format, self._seed = prompt, tokenizer, tool_format, seed
        self.room = room
        self.ids: list[int] = prompt.ids.tolist()
        self.is_truncated = False
        self._sampled = [False] * len(self.ids)
        self._turns: list[Completion] = []
        self._messages: list[Message] = []
        self._results: list[ToolResult] = []

    @property
    def calls(self) -> list[dict[str, Any]]:
        """Those that wait for results."""
        return [] if self.is_truncated else [call["function"] for call in self._messages[-1].get("tool_calls", ())]

    def next_seed(self) -> int:
        """Hashed, because the seeds of a group's episodes are consecutive."""
        return xxhash.xxh3_64_intdigest(f"{self._seed} {len(self._turns)}".encode())

    def add_turn(self, turn: Completion) -> None:
        if len(turn.tokens) > (room := self.room):
            turn = replace(turn, tokens=turn.tokens[:room], logprobs=turn.logprobs[:room], finish_reason="length")
        self._turns.append(turn)
        self._messages.append(self._message(turn))
        self.is_truncated = turn.finish_reason == "length"
        self._extend(turn.tokens, sampled=True)

    def add_results(self, results: list[ToolResult]) -> None:
        """Results that leave the model no room to answer are left out, and end the episode."""
        assert self._format is not None
        self._results += results
        messages = [result.message for result in results]
        # A model can ask a tool for any amount of text, and a tokenizer needs about a hundred bytes per character.
        may_fit = sum(len(message["content"]) for message in messages) < self.room * _MOST_CHARS_PER_TOKEN
        if not may_fit or len(tokens := self._format.results(messages)) >= self.room:
            self.is_truncated = True
        else:
            self._messages += messages
            self._extend(tokens, sampled=False)

    def episode(self) -> Episode:
        last = self._turns[-1]
        stop = len(self.ids) - (last.finish_reason == "stop")
        logprobs: Any = [logprob for turn in self._turns for logprob in turn.logprobs]
        return Episode(
            prompt=self._prompt,
            text=self._text(self.ids[len(self._prompt.ids) : stop]),
            last_turn=self._text(self.ids[len(self.ids) - len(last.tokens) : stop]),
            messages=self._messages,
            trajectory=Trajectory(np.array(self.ids), np.array(self._sampled), logprobs, self.is_truncated),
            version=min(turn.version for turn in self._turns),
            turns=len(self._turns),
            tool_calls=len(self._results),
            tool_failures=sum(result.has_failed for result in self._results),
        )

    def _message(self, turn: Completion) -> Message:
        if self._format:
            return self._format.parse(turn.tokens, self.ids)
        own = getattr(self._tokenizer, "response_template", None)
        if own and isinstance(self._prompt.content, list):
            return parse_turn(self._tokenizer, turn.tokens, self.ids, own, None)
        return {"role": "assistant", "content": self._text(turn.tokens[: -1 if turn.finish_reason == "stop" else None])}

    def _extend(self, tokens: list[int], *, sampled: bool) -> None:
        self.ids += tokens
        self._sampled += [sampled] * len(tokens)
        self.room -= len(tokens)

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)
