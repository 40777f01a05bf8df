"""What a row means: plain text, a prompt with its completion, a conversation, or tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any

from shardwise.train.data.cells import deserialized, flag_of, is_empty, lists_nothing, text_of
from shardwise.train.data.columns import (
    EXPECTED_COLUMNS,
    MASK_COLUMNS,
    MEDIA_COLUMNS,
    SHAPES,
    TEMPLATE_OPTIONS,
    Columns,
)
from shardwise.train.data.messages import CONTEXT_ONLY, Message, has_writing, is_chat, messages_of, tools_of
from shardwise.train.data.rows import MAX_ROW_CHARS, DataWarnings, Document, Origin, Row, listed, quoted
from shardwise.train.data.token_rows import Tokens, tokens_of

_SYSTEM_COLUMNS = ("system", "system_prompt")
_TOOL_COLUMNS = ("tools", "functions")
_INPUT_COLUMNS = ("input", "context")
_CHAT_COLUMNS = (*_SYSTEM_COLUMNS, *_TOOL_COLUMNS, "history", "documents")
_RENAME = "Rename some, or name them with `columns` in a --config file."


@dataclass(frozen=True)
class Text:
    origin: Origin
    parts: Iterator[str]


@dataclass(frozen=True)
class Completion:
    origin: Origin
    prompt: str
    completion: str


@dataclass(frozen=True)
class Conversation:
    origin: Origin
    messages: list[Message]
    answers: list[int]  # the indices of the messages to learn
    tools: Any = None
    documents: Any = None
    options: dict[str, Any] = field(default_factory=dict)  # of the chat template


Example = Text | Completion | Conversation | Tokens


def examples_of(row: Row, warnings: DataWarnings, columns: Columns = Columns()) -> Iterator[Example]:
    """None, and a warning, if the row has nothing to learn from."""
    _refuse_media(row)
    shape = _shape_of(row, warnings, columns)
    if shape is None or not _is_wanted(row, shape, warnings):
        return
    if shape == ("input_ids",):
        yield from tokens_of(row)
    elif shape == ("text",):
        text = row.fields["text"]
        if not isinstance(text, Document):
            _require_within(row, _SYSTEM_COLUMNS, "`text`", text := text_of(row.origin, "text", text))
        yield Text(row.origin, text.parts if isinstance(text, Document) else iter([text]))
    elif len(shape) == 1:
        yield from _conversation(row, [], _whole_conversation(row, shape[0]), warnings)
    elif _is_bare_prompt(row, shape[0]) and not is_chat(row.fields["completion"]):
        if is_empty(row.fields["prompt"]):
            warnings.count("Kept {} with an empty `prompt`", row.origin)
        yield Completion(row.origin, _prompt_text(row), text_of(row.origin, "completion", row.fields["completion"]))
    else:
        context, given = _question(row, shape[0]), _said(row, shape[1], "assistant")
        # In preference data, an answer often comes with the conversation that led to it.
        said = [(message["role"], message["content"]) for message in given]
        if (
            context
            and context[-1]["role"] == "user"
            and (last := ("user", context[-1]["content"])) in said[len(context) - 1 :]
        ):
            after = said.index(last, len(context) - 1) + 1
            context, given = given[:after], given[after:]
        yield from _conversation(row, context, given, warnings)


def prompts_of(row: Row, warnings: DataWarnings) -> Iterator[Completion | Conversation]:
    """What a row asks, without any answer. Each line of a plain text file is a prompt of its own."""
    _refuse_media(row)
    # Beside `prompt`, `messages` usually holds the same and a model answer.
    present = [name for name in ("prompt", "messages", "conversations", "instruction", "text") if name in row.fields]
    if not present and not all(map(is_empty, row.fields.values())):
        raise row.origin.error(f"a row needs `prompt` or `messages`, but this has {listed(row.fields)}. {_RENAME}")
    column = next((name for name in present if not is_empty(row.fields[name])), None)
    if column is None:
        warnings.count("Dropped {} with no prompt", row.origin)
    elif isinstance(value := row.fields[column], Document):
        yield from (Completion(at, line.strip(), "") for at, line in _lines(row.origin.file, value) if line.strip())
    elif _is_bare_prompt(row, column):
        yield Completion(row.origin, text_of(row.origin, column, value), "")
    else:
        is_list = column in ("messages", "conversations")
        messages = _framed(
            row, messages_of(row.origin, column, value) if is_list else _question(row, column, asks=True)
        )
        asked = list(dropwhile(lambda message: message["role"] == "assistant", reversed(messages)))[::-1]
        if len(asked) < len(messages):
            warnings.count("Left out the assistant's last answer in {}", row.origin)
        if asked:
            _count_empty_questions(row, asked, warnings)
            yield _with_columns(row, asked, [])
        else:
            warnings.count("Dropped {} with no prompt", row.origin)


def _lines(file: str, document: Document) -> Iterator[tuple[Origin, str]]:
    number, unfinished = 1, ""
    for part in document.parts:
        *lines, unfinished = (unfinished + part).split("\n")
        yield from ((Origin(file, at), line) for at, line in enumerate(lines, number))
        number += len(lines)
        if len(unfinished) > MAX_ROW_CHARS:
            raise Origin(file, number).too_large("Give each prompt a line of its own.")
    yield Origin(file, number), unfinished


def _ignoring(column: str) -> str:
    return f"give the source `columns: {{{column}: null}}` in a --config file"


def _shape_of(row: Row, warnings: DataWarnings, columns: Columns) -> tuple[str, ...] | None:
    fields = row.fields
    shapes = [shape for shape in SHAPES if all(column in fields for column in shape)]
    if not is_empty(chosen := fields.get("chosen")) and chosen not in map(fields.get, ("messages", "completion")):
        raise row.origin.error(
            "`chosen` makes this a preference pair, which is not trained on as such. To learn the chosen answers, give "
            "the source `columns: {completion: chosen}` in a --config file, or `{messages: chosen}` if they are whole "
            "conversations."
        )
    if not shapes and not all(map(is_empty, fields.values())):
        raise row.origin.error(f"a row needs {EXPECTED_COLUMNS}, but this has {listed(fields)}. {_RENAME}")
    # What the user has named comes first.
    shapes = [shape for shape in shapes if any(map(columns.renamed.get, shape))] or shapes
    filled = [shape for shape in shapes if not is_empty(fields[shape[-1]])]
    if not filled:
        warnings.count(
            f"Dropped {{}} with an empty `{shapes[0][-1]}`" if shapes else "Dropped {} with no data", row.origin
        )
        return None
    if filled[:2] == [("text",), ("input_ids",)] and not all(is_empty(fields.get(name)) for name in MASK_COLUMNS):
        filled.reverse()
    if len(filled) > 1:
        warnings.count(f"Used `{filled[0][-1]}` and not `{filled[1][-1]}` in {{}} with both", row.origin)
    return filled[0]


def _refuse_media(row: Row) -> None:
    for column in MEDIA_COLUMNS:
        if not lists_nothing(row.fields.get(column)):
            raise row.origin.error(
                f"this row has `{column}`, and only text is trained on. Remove such rows or, if the text makes sense "
                f"without it, {_ignoring(column)}."
            )


def _is_wanted(row: Row, shape: tuple[str, ...], warnings: DataWarnings) -> bool:
    """A `label` judges an answer. Beside plain text it is the text's class, which leaves the text what it is."""
    judged = () if shape in (("text",), ("input_ids",)) else ("label", "kto_tag")
    for column in (*judged, "loss", "train", "weight"):
        if is_empty(value := row.fields.get(column)) or flag_of(value):
            continue
        if column in judged:
            raise row.origin.error(
                f"`{column}` is {quoted(value)}, which may mark a bad answer, and every answer would be learned as a "
                f"good one. Keep only the good rows or, if it means something else, {_ignoring(column)}."
            )
        if flag_of(value) is None:
            raise row.origin.error(
                f"`{column}` is {quoted(value)}, but a row is either learned or not. Give 1 or 0 or, if it means "
                f"something else, {_ignoring(column)}."
            )
        warnings.count(f"Left out {{}} whose `{column}` says so", row.origin)
        return False
    return True


def _require_within(row: Row, columns: tuple[str, ...], used: str, text: str) -> None:
    """A column that the model would not see does no harm if its text is in the one that is used."""
    for column in columns:
        if not is_empty(value := row.fields.get(column)) and str(value).strip() not in text:
            raise row.origin.error(
                f"`{column}` is {quoted(value)}, which the model would not see beside {used}. "
                f"Make it part of that or, to leave it out, {_ignoring(column)}."
            )


def _is_bare_prompt(row: Row, column: str) -> bool:
    """Whether the column holds text for the model to continue, and not something to put in a chat template."""
    if column not in ("prompt", "text") or is_chat(value := row.fields[column]):
        return False
    given = {name: each for name in _CHAT_COLUMNS if not lists_nothing(each := row.fields.get(name))}
    return all(name in _SYSTEM_COLUMNS and str(each).strip() in str(value) for name, each in given.items())


def _prompt_text(row: Row) -> str:
    prompt = text_of(row.origin, "prompt", row.fields["prompt"])
    _require_within(row, _INPUT_COLUMNS, "`prompt`", prompt)
    return prompt


def _whole_conversation(row: Row, column: str) -> list[Message]:
    """With the answer that another column may hold to its last question."""
    messages = messages_of(row.origin, column, row.fields[column])
    _require_within(row, ("context",), f"`{column}`", "\n".join(message["content"] for message in messages))
    for mask in MASK_COLUMNS[1:] if "input_ids" not in row.fields else ():
        if not is_empty(row.fields.get(mask)):
            raise row.origin.error(
                f"`{mask}` has no `input_ids` to apply to. Mark the answers that are not to be learned with "
                f'"weight": 0, and {_ignoring(mask)}.'
            )
    answer = next((name for name in ("completion", "output", "response") if not is_empty(row.fields.get(name))), None)
    if answer and messages and messages[-1]["role"] != "assistant":
        return messages + _said(row, answer, "assistant")
    return messages


def gains_template(row: Row) -> bool:
    """Whether only a column such as `system` makes a conversation of this row's prompt and completion."""
    strings = all(
        isinstance(value := row.fields.get(name), str) and not is_chat(value) for name in ("prompt", "completion")
    )
    has_others = any(not is_empty(row.fields.get(name)) for name in ("messages", "conversations"))
    return strings and not has_others and not _is_bare_prompt(row, "prompt")


def _question(row: Row, column: str, *, asks: bool = False) -> list[Message]:
    """With `asks`, other columns are there for a reward function, and need not be shown to the model."""
    if column == "instruction" and not is_chat(row.fields[column]):
        texts = (text_of(row.origin, name, row.fields.get(name)) for name in (column, *_INPUT_COLUMNS))
        return [{"role": "user", "content": "\n\n".join(text for text in texts if text.strip())}]
    messages = _said(row, column, "user")
    if not asks:
        _require_within(row, _INPUT_COLUMNS, f"`{column}`", "\n".join(message["content"] for message in messages))
    return messages


def _said(row: Row, column: str, role: str) -> list[Message]:
    value = row.fields[column]
    if isinstance(value, dict) and not {"role", "from"}.isdisjoint(value):
        value = [value]
    if is_chat(value):
        return messages_of(row.origin, column, value)
    return [{"role": role, "content": text_of(row.origin, column, value)}]


def _conversation(
    row: Row, context: list[Message], given: list[Message], warnings: DataWarnings
) -> Iterator[Conversation]:
    """The assistant's messages in `given` are learned."""
    messages = _framed(row, context + given)
    first = len(messages) - len(given)
    answers = [
        index
        for index, message in enumerate(given, first)
        if message["role"] == "assistant" and CONTEXT_ONLY not in message and has_writing(message)
    ]
    if not answers:
        warnings.count("Dropped {} with no answer from the assistant", row.origin)
        return
    _count_empty_questions(row, messages, warnings)
    yield _with_columns(row, messages, answers)


def _count_empty_questions(row: Row, messages: list[Message], warnings: DataWarnings) -> None:
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        warnings.count("Kept {} with an empty message from the user", row.origin)


def _framed(row: Row, messages: list[Message]) -> list[Message]:
    """After the row's system prompt and `history`."""
    if sum(len(message["content"]) for message in messages) > MAX_ROW_CHARS:
        raise row.origin.too_large()
    own = [message for message in messages[:1] if message["role"] in ("system", "developer")]
    column = next((name for name in _SYSTEM_COLUMNS if not is_empty(row.fields.get(name))), None)
    system = own or ([{"role": "system", "content": text_of(row.origin, column, row.fields[column])}] if column else [])
    if system:
        _require_within(row, _SYSTEM_COLUMNS, "the row's other system prompt", system[0]["content"])
    return [*system, *_history(row), *messages[len(own) :]]


def _history(row: Row) -> list[Message]:
    """Earlier turns, as messages or as Alpaca's pairs of a question and its answer."""
    history = [] if is_empty(value := row.fields.get("history")) else deserialized(row.origin, "history", value)
    if isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        turns = (zip(("user", "assistant"), pair, strict=True) for pair in history)
        history = [{"role": role, "content": content} for turn in turns for role, content in turn]
    return messages_of(row.origin, "history", history)


def _with_columns(row: Row, messages: list[Message], answers: list[int]) -> Conversation:
    origin = row.origin
    given = {name: value for name, value in row.fields.items() if not is_empty(value)}
    tools = [tool for name in _TOOL_COLUMNS if name in given for tool in tools_of(origin, name, given[name])]
    documents, options = (deserialized(origin, name, given.get(name)) for name in ("documents", TEMPLATE_OPTIONS))
    if not isinstance(options, dict | None):
        raise origin.error(f'`{TEMPLATE_OPTIONS}` is {quoted(options)}. Write it as {{"enable_thinking": false}}')
    messages = [{key: value for key, value in message.items() if key != CONTEXT_ONLY} for message in messages]
    return Conversation(origin, messages, answers, tools or None, documents or None, options or {})
