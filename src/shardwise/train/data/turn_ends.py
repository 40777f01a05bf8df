"""How a chat template ends the assistant's turns, and so at which tokens generation has to stop."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from shardwise.train.data.template import (
    ANSWER,
    ANSWERING,
    ARGUMENT,
    ASKING,
    CALL,
    CALLING,
    QUESTION,
    REPORTING,
    RESULT,
    THOUGHT,
    Template,
)


@dataclass(frozen=True)
class TurnEnd:
    last: str
    """What the model writes to stop. Mostly one token, but plain text with some templates."""
    earlier: str
    """What stands for it once another message follows. Empty if nothing does."""
    unwritten: str = ""
    """What has to be added after a last turn, where the template stops short of `last`."""


class TurnEnds:
    def __init__(self, template: Template, tokenizer: Any) -> None:
        self._template = template
        self._eos: str = tokenizer.eos_token or ""
        added = {*map(str, tokenizer.added_tokens_decoder.values()), *tokenizer.all_special_tokens}
        longest_first = sorted((token for token in added if token.strip()), key=len, reverse=True)
        self.marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        """Matches the spelling of a special token."""

    @cached_property
    def of_text(self) -> TurnEnd:
        trial = self._template.trial
        closing = trial([ASKING, ANSWERING]).rpartition(ANSWER)[2]
        between = trial([ASKING, ANSWERING, ASKING], prompt=True).partition(ANSWER)[2].partition(QUESTION)[0]
        markers, following = self.marker.findall(closing), self.marker.findall(between)
        if markers:
            if closing == trial([ASKING], prompt=True).rpartition(QUESTION)[2]:  # A generation prompt always follows.
                markers = markers[:1]
            # Cohere ends the response and then the turn. Phi ends the turn and then, only if it is last, the text.
            kept = [
                ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], zip(markers, following, strict=False))
            ]
            if kept:
                last = self._eos if self._eos in kept else kept[-1]
                return TurnEnd(last, last)
            last = self._eos if self._eos in markers else markers[0]
            plain = closing.partition(last)[0].rstrip()
            return TurnEnd(last, plain if plain.strip() and between.startswith(plain) else "".join(following[:1]))
        if closing.strip():
            return TurnEnd(closing.rstrip(), closing.rstrip())
        if between.lstrip().startswith(tuple(following[:1])):  # GLM stops by writing the next speaker's token.
            return TurnEnd(following[0], following[0], between[: between.index(following[0])] + following[0])
        return TurnEnd(self._eos, "", self._eos)

    @cached_property
    def of_calls(self) -> TurnEnd:
        trial, text = self._template.trial, self.of_text
        closing = trial([ASKING, CALLING]).rpartition(ARGUMENT)[2]
        between = trial([ASKING, CALLING, REPORTING], prompt=True).partition(ARGUMENT)[2].partition(RESULT)[0]
        if text.last and text.last in closing:
            return TurnEnd(text.last, next((end for end in (text.last, text.earlier) if end in between), ""))
        if text.unwritten:
            following = self.marker.search(between, len(closing.rstrip()))
            if following and text.earlier:
                return TurnEnd(following[0], following[0], between[len(closing.rstrip()) : following.end()])
            return text
        # DeepSeek's templates close a list of calls only if it has several.
        several = trial([ASKING, CALLING | {"tool_calls": [CALL, CALL]}]).rpartition(ARGUMENT)[2]
        if several.startswith(closing) and text.last in several:
            return TurnEnd(text.last, "", several[len(closing) : several.index(text.last)] + text.last)
        if markers := self.marker.findall(closing):
            return TurnEnd(markers[-1], markers[-1] if between.startswith(closing.rstrip()) else "")
        return TurnEnd(text.last, "", text.last)

    def stops(self) -> list[str]:
        """The special tokens among them."""
        ends = [self.of_text, self.of_calls] if self._template.writes_calls else [self.of_text]
        # What ends an earlier turn of gpt-oss also ends the reasoning within a turn.
        within = (
            self._template.trial([ASKING, ANSWERING | {"reasoning": THOUGHT}])
            .partition(THOUGHT)[2]
            .partition(ANSWER)[0]
        )
        texts = [end.last for end in ends] + [end.earlier for end in ends if end.earlier not in within]
        return list(dict.fromkeys(filter(self.marker.fullmatch, texts)))
