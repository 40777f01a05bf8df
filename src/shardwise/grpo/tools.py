"""The functions that a model may call during an episode."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from shardwise.errors import ShardwiseError
from shardwise.grpo.tool_format import ToolFormat
from shardwise.grpo.user_code import UserFunction, call_all
from shardwise.launch.console import describe
from shardwise.train.data.messages import Message, as_json

_MOST_FORMATS = 64


@dataclass(frozen=True)
class ToolResult:
    message: Message
    has_failed: bool


class Tools:
    """Making one runs the files. It is false if there are no tools."""

    def __init__(self, specs: Sequence[str] = ()) -> None:
        loaded = [UserFunction("--tool", spec, "tools.py:search") for spec in specs]
        self.schemas: list[dict[str, Any]] = list(map(_schema, loaded))
        self.identity = ", ".join(each.identity for each in loaded) or None
        self._functions: dict[str, Any] = {}
        for schema, each in zip(self.schemas, loaded, strict=True):
            if (name := schema["function"]["name"]) in self._functions:
                raise ShardwiseError(f"Two of the tools are named {name}, which is all that a call says. Rename one.")
            self._functions[name] = each.function
        self._formats: dict[tuple[Any, ...], ToolFormat] = {}

    def __len__(self) -> int:
        return len(self._functions)

    def check(self, tokenizer: Any) -> None:
        """Raise unless the chat template can write calls and results, and the calls can be read back."""
        if self:
            self.format_for(tokenizer, {})

    def format_for(self, tokenizer: Any, options: dict[str, Any]) -> ToolFormat:
        """`options` are a prompt's for the chat template."""
        key = id(tokenizer), as_json(options)  # The format refers to the tokenizer, so no other gets this id.
        if key not in self._formats:
            if len(self._formats) == _MOST_FORMATS:
                self._formats.clear()
            self._formats[key] = ToolFormat(tokenizer, self.schemas, options)
        return self._formats[key]

    def run(self, calls: Sequence[dict[str, Any]]) -> list[ToolResult]:
        """In the order of `calls`, each of which has a `name` and `arguments`. The model is told of a failure."""
        outcomes = dict(call_all(partial(self._call, call["name"], call["arguments"]) for call in calls))
        results = []
        for index, call in enumerate(calls):
            value, error = outcomes[index].value, outcomes[index].error
            text = _text(call["name"], value) if error is None else str({"error": str(error)})
            # A model can spell half a character in JSON, and a tool can echo it. No tokenizer takes that.
            content = text.encode(errors="backslashreplace").decode()
            results.append(ToolResult({"role": "tool", "name": call["name"], "content": content}, error is not None))
        return results

    def _call(self, name: str, arguments: Any) -> Any:
        if name not in self._functions:
            raise ValueError(f"Tool {name} not found.")
        return self._functions[name](**deepcopy(arguments))


def _schema(tool: UserFunction) -> dict[str, Any]:
    try:
        return get_json_schema(tool.function)
    except Exception as error:
        raise ShardwiseError(
            f"--tool: cannot describe {tool.name} to the model ({describe(error)}). It must be a function with a type "
            "hint on each parameter, and a docstring that explains each under `Args:`."
        ) from error


def _text(name: str, value: Any) -> str:
    """A list of content blocks, as in `[{"type": "text", "text": "..."}]`, stands for their text."""
    blocks = value if isinstance(value, list) and all(isinstance(each, dict) for each in value) else []
    for block in blocks:
        if (kind := block.get("type")) in ("image", "audio", "video") and kind in block:
            raise ShardwiseError(f"The tool {name} returned {kind} content, and only text is trained on. Return text.")
    if blocks and all(block.get("type") == "text" and "text" in block for block in blocks):
        return "".join(str(block["text"]) for block in blocks)
    return str(value)
