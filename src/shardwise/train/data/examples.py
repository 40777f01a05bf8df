"""What a row means: plain text, a prompt with its completion, or a conversation."""

import ast
import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import dropwhile
from typing import Any

from shardwise.train.data.json_reader import DECODER
from shardwise.train.data.rows import (
    EXPECTED_COLUMNS,
    MAX_ROW_CHARS,
    SHAPES,
    Document,
    Place,
    Row,
    Tally,
    column_name,
    listed,
    printable,
    quoted,
)

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "ai", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "ipython"), "tool"),
}
_SERIALIZED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", re.IGNORECASE)
# NumPy prints an array with no commas between its items. Strings are matched so as to be passed over.
_STRING_OR_MISSING_COMMA = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}(?=\s+\{)""")
_MESSAGE_FORM = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'

Message = dict[str, Any]


@dataclass(frozen=True)
class Text:
    place: Place
    parts: Iterator[str]


@dataclass(frozen=True)
class Completion:
    place: Place
    prompt: str
    completion: str


@dataclass(frozen=True)
class Conversation:
    place: Place
    messages: list[Message]
    answers: list[int]  # the indices of the messages to learn
    tools: Any = None


Example = Text | Completion | Conversation


def example_of(row: Row, tally: Tally) -> Example | None:
    """None, and an entry in the tally, if the row has nothing to learn from."""
    shapes = [shape for shape in SHAPES if all(column in row.fields for column in shape)]
    if not shapes and not all(map(_is_empty, row.fields.values())):
        raise row.place.error(f"a row needs {EXPECTED_COLUMNS}, but this has {listed(row.fields)}. Rename or add some.")
    filled = [shape for shape in shapes if not _is_empty(row.fields[shape[-1]])]
    if not filled:
        tally.count(f"Dropped {{}} with an empty `{shapes[0][-1]}`" if shapes else "Dropped {} with no data", row.place)
        return None
    shape = filled[0]
    if len(filled) > 1:
        tally.count(f"Used `{shape[-1]}` and not `{filled[1][-1]}` in {{}} with both", row.place)
    if shape == ("text",):
        text = row.fields["text"]
        return Text(row.place, text.parts if isinstance(text, Document) else iter([_text(row.place, "text", text)]))
    if len(shape) == 1:
        return _conversation(row, messages_of(row.place, shape[0], row.fields[shape[0]]), 0, tally)
    return _completion(row, tally)


def prompts_of(row: Row, tally: Tally) -> Iterator[Completion | Conversation]:
    """What a row asks, without any answer. Each line of a plain text file is a prompt of its own."""
    place, columns = row.place, [shape[0] for shape in SHAPES if shape[0] in row.fields]
    if not columns and not all(map(_is_empty, row.fields.values())):
        raise place.error(f"a row needs `prompt` or `messages`, but this has {listed(row.fields)}. Rename or add one.")
    # Beside `prompt`, `messages` usually holds the same and a model answer.
    filled = sorted((column for column in columns if not _is_empty(row.fields[column])), key="prompt".__ne__)
    value = row.fields[filled[0]] if filled else ""
    if isinstance(value, Document):
        lines = enumerate("".join(value.parts).split("\n"), 1)
        yield from (Completion(Place(place.file, at), line.strip(), "") for at, line in lines if line.strip())
    elif not filled:
        tally.count("Dropped {} with no prompt", place)
    elif filled[0] in ("prompt", "text") and not _is_chat(value):
        yield Completion(place, _text(place, filled[0], value), "")
    else:
        messages = _with_system(row, messages_of(place, filled[0], value))
        asked = list(dropwhile(lambda message: message["role"] == "assistant", reversed(messages)))[::-1]
        if len(asked) < len(messages):
            tally.count("Left out the assistant's last answer in {}", place)
        if asked:
            yield Conversation(place, asked, [], _tools(row))
        else:
            tally.count("Dropped {} with no prompt", place)


def _completion(row: Row, tally: Tally) -> Example | None:
    place, prompt, completion = row.place, row.fields["prompt"], row.fields["completion"]
    if not (_is_chat(prompt) or _is_chat(completion)):
        if _is_empty(prompt):
            tally.count("Kept {} with an empty `prompt`", place)
        return Completion(place, _text(place, "prompt", prompt), _text(place, "completion", completion))
    context, reply = (
        messages_of(place, column, value if _is_chat(value) else [{"role": role, "content": value}])
        for column, value, role in (("prompt", prompt, "user"), ("completion", completion, "assistant"))
    )
    return _conversation(row, context + reply, len(context), tally)


def _with_system(row: Row, messages: list[Message]) -> list[Message]:
    if sum(len(message["content"]) for message in messages) > MAX_ROW_CHARS:
        raise row.place.too_large()
    system = row.fields.get("system")
    if _is_empty(system) or not messages or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": _text(row.place, "system", system)}, *messages]


def _tools(row: Row) -> Any:
    tools = row.fields.get("tools")
    return None if _is_empty(tools) else _deserialized(row.place, "tools", tools)


def _conversation(row: Row, given: list[Message], first_answer: int, tally: Tally) -> Conversation | None:
    messages = _with_system(row, given)
    first_answer += len(messages) - len(given)
    answers = [
        index
        for index, message in enumerate(messages[first_answer:], first_answer)
        if message["role"] == "assistant"
        and message.get("weight") != 0
        and (message["content"].strip() or message.get("tool_calls"))
    ]
    if not answers:
        tally.count("Dropped {} with no answer from the assistant", row.place)
        return None
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        tally.count("Kept {} with an empty message from the user", row.place)
    return Conversation(row.place, messages, answers, _tools(row))


def messages_of(place: Place, column: str, value: Any) -> list[Message]:
    """`value` in the form that chat templates take."""
    value = _deserialized(place, column, value)
    if not isinstance(value, list):
        raise place.error(f"`{column}` is {quoted(value)}, not a list. Write it as {_MESSAGE_FORM}")
    return [_message(place, number, item) for number, item in enumerate(value, 1)]


def _message(place: Place, number: int, item: Any) -> Message:
    members = {column_name(str(key)): value for key, value in item.items()} if isinstance(item, dict) else {}
    has_content = not {"content", "value", "tool_calls"}.isdisjoint(members)
    # Arrow fills in the keys that a message lacks with nulls, and templates test whether a key is there.
    message = {key: value for key, value in members.items() if value is not None}
    role = message.pop("role", message.pop("from", None))
    content = message.pop("content", message.pop("value", None))
    if role is None or not has_content:
        raise place.error(f"message {number} is {quoted(item)}. It needs a role and content, as in {_MESSAGE_FORM}")
    if column_name(str(role)) not in _ROLES:
        raise place.error(f"message {number} has the role {quoted(role)}. Use system, user, assistant or tool.")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise place.error(f"message {number} has content that is not text. Remove it: only text is trained on.")
        content = "".join(part["text"] for part in content)
    return {"role": _ROLES[column_name(str(role))], "content": _text(place, "content", content), **message}


def _deserialized(place: Place, column: str, value: Any) -> Any:
    """A table's cell holds a list as JSON or, if pandas or `datasets` wrote it, as a Python literal."""
    if not isinstance(value, str):
        return value
    if len(value) > MAX_ROW_CHARS:
        raise place.too_large()
    try:
        return DECODER.decode(value.strip())
    except (ValueError, RecursionError) as error:
        reason = printable(getattr(error, "msg", error))
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(_STRING_OR_MISSING_COMMA.sub(lambda found: found[1] or "},", value.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise place.error(
            f"`{column}` is {quoted(value)}, which is not valid JSON ({reason}). Write it as a JSON list of objects."
        ) from None


def _text(place: Place, column: str, value: Any) -> str:
    if _is_missing(value):
        return ""
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if not isinstance(value, str | int | float | Decimal):
        raise place.error(f"`{column}` is {quoted(value)}, not text. Make it one string, in one object per row.")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if len(text) > MAX_ROW_CHARS:
        raise place.too_large()
    return text


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_SERIALIZED_MESSAGES.match(value)))


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_empty(value: Any) -> bool:
    return _is_missing(value) or value == [] or (isinstance(value, str | bytes) and not value.strip())
