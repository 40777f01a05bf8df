"""How one chat template spells tool calls and their results: reading the first, and writing the second.

Calls are read by transformers' `parse_response`, which needs a response template. Few tokenizers ship one, so those
that TRL and transformers know are tried too. One is used only if it reads back a call that the chat template wrote.
"""

import copy
import inspect
import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.train.data.examples import Conversation
from shardwise.train.data.messages import Message
from shardwise.train.data.rows import DataWarnings, Origin, listed
from shardwise.train.data.template import ARGUMENT, ASKING, CALL, CALLING, OTHER_TEMPLATE, REPORTING, RESULT, Template
from shardwise.train.data.turn_ends import TurnEnds

_ORIGIN = Origin("--tool")
_FAMILIES = ("qwen2", "qwen3_5", "gemma4")  # One model type for each response template of `transformers serve`.


class ToolFormat:
    def __init__(self, tokenizer: Any, schemas: list[dict[str, Any]], options: dict[str, Any]) -> None:
        if "tools" not in inspect.signature(tokenizer.parse_response).parameters:
            raise ShardwiseError("--tool needs transformers 5.15 or later, to read calls. Upgrade transformers.")
        self._tokenizer, self._schemas = tokenizer, schemas
        self._conversation = Conversation(_ORIGIN, [], [], schemas, None, options)
        # A date is written only in the system prompt, which is no part of the text that is taken from here.
        self._template = Template(tokenizer, self._conversation, date.today())
        if not self._template.writes_calls or RESULT not in self._template.trial([ASKING, CALLING, REPORTING]):
            raise ShardwiseError(
                "--tool needs a chat template that writes tool calls and their results, and this model's does not. "
                f"Use a model that was trained for tools, or {OTHER_TEMPLATE}."
            )
        self._end = TurnEnds(self._template, tokenizer).of_calls
        self._response_template = next(filter(self._reads_calls, _response_templates(tokenizer)), None)
        if self._response_template is None:
            raise ShardwiseError(
                "--tool: no known response template reads the calls of this chat template. Run `pip install trl`, "
                "which has those of many models, or add a `response_template` to the model's tokenizer_config.json."
            )
        self.results([REPORTING])

    def parse(self, tokens: list[int], context: list[int]) -> Message:
        """The assistant's message in `tokens`, which the model wrote after `context`."""
        return parse_turn(self._tokenizer, tokens, context, self._response_template, self._schemas)

    def results(self, messages: Sequence[Message]) -> list[int]:
        """The tokens between the one that ended a turn of calls and the model's next turn.

        They are taken from a short made-up conversation. Rendering the real one would spell the model's turns anew.
        """
        names = [message["name"] for message in messages]
        after = self._after_calls(names, messages) or self._after_calls(names[:1], messages)  # Some write only one.
        if not after:
            raise ShardwiseError(
                f"--tool: the chat template cannot write the results of {listed(names)}. To train, {OTHER_TEMPLATE}."
            )
        # Encoded alone the text would count as a start, where SentencePiece adds a space.
        before, whole = self._encode(self._end.last), self._encode(self._end.last + after)
        return whole[len(before) :] if whole[: len(before)] == before else self._encode(after)

    def _after_calls(self, names: list[str], results: Sequence[Message]) -> str:
        """Empty if the template refuses these calls, or leaves out the last."""
        arguments: list[dict[str, str]] = [{}] * (len(names) - 1) + [{"key": ARGUMENT}]
        functions = [{"name": name, "arguments": given} for name, given in zip(names, arguments, strict=True)]
        calling = [ASKING, CALLING | {"tool_calls": [{"type": "function", "function": each} for each in functions]}]
        try:
            text = self._render([*calling, *results], prompt=True).partition(ARGUMENT)[2]
            if self._end.earlier and self._end.earlier in text:
                return text.partition(self._end.earlier)[2]
            return text[_shared(self._render(calling).partition(ARGUMENT)[2], text) :]
        except ShardwiseError:
            return ""

    def _reads_calls(self, response_template: dict[str, Any]) -> bool:
        prompt = self._render([ASKING], prompt=True)
        opening, marker, closing = self._render([ASKING, CALLING]).rpartition(ARGUMENT)
        text = opening + marker + closing.partition(self._end.last)[0] + self._end.last
        start = _shared(prompt, text)
        message = _parsed(self._tokenizer, text[start:], text[:start], response_template, None) or {}
        return [call["function"] for call in message.get("tool_calls", ())] == [CALL["function"]]

    def _render(self, messages: list[Message], *, prompt: bool = False) -> str:
        conversation = self._template.fitted(replace(self._conversation, messages=messages), DataWarnings())
        return self._template.render(conversation, conversation.messages, prompt=prompt)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def parse_turn(
    tokenizer: Any,
    tokens: list[int],
    context: list[int],
    response_template: dict[str, Any] | None,
    schemas: list[dict[str, Any]] | None,
) -> Message:
    """A turn that cannot be parsed is all content, and so calls nothing. Each call has a `name` and `arguments`."""
    message = _parsed(tokenizer, tokens, context, response_template, schemas)
    return message or {"role": "assistant", "content": tokenizer.decode(tokens, skip_special_tokens=True)}


def _parsed(tokenizer: Any, turn: Any, context: Any, response_template: Any, schemas: Any) -> Message | None:
    try:
        message = tokenizer.parse_response(turn, response_template, prefix=context, tools=schemas)
        content = (message.get("content") or "").removesuffix(tokenizer.eos_token or "")
        calls = list(map(_checked_call, message.pop("tool_calls", None) or ()))
    except Exception:  # A model may write anything, and the parsers raise errors of many kinds.
        return None
    return {"role": "assistant", **message, "content": content} | ({"tool_calls": calls} if calls else {})


def _shared(first: str, second: str) -> int:
    """The length of the start that they have in common."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def _checked_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    function["name"].encode()  # Raises unless it is text that a tokenizer takes.
    arguments = {} if function.get("arguments") is None else function["arguments"]
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _response_templates(tokenizer: Any) -> Iterator[dict[str, Any]]:
    if own := getattr(tokenizer, "response_template", None):
        yield own
    with suppress(ImportError, ValueError):  # TRL is optional, and knows a chat template only by its exact text.
        from trl.chat_template_utils import add_response_schema

        yield add_response_schema(copy.copy(tokenizer)).response_template
    with suppress(ImportError):
        from transformers.cli.serving.utils import get_response_template

        for family in _FAMILIES:
            config: Any = SimpleNamespace(model_type=family)
            yield get_response_template(None, config) or {}
