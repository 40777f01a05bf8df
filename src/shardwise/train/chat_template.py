"""The chat template that a run trains with and exports: the model's own, or the one that --chat-template names."""

import re
from copy import copy
from datetime import date
from pathlib import Path
from typing import Any

import transformers

from shardwise.errors import ShardwiseError
from shardwise.object_store import AnyPath
from shardwise.train.data import PLAIN_CHAT_TEMPLATE
from shardwise.train.data.decoding import open_text
from shardwise.train.data.downloads import on_this_host
from shardwise.train.data.examples import Conversation
from shardwise.train.data.files import unreadable
from shardwise.train.data.json_reader import DECODER
from shardwise.train.data.rows import Origin, listed, quoted
from shardwise.train.data.template import Template
from shardwise.train.data.turn_ends import TurnEnds
from shardwise.train.locations import location
from shardwise.train.model_files import model_files

Templates = str | dict[str, str]

_BUILT_IN = {
    "plain": PLAIN_CHAT_TEMPLATE,
    "chatml": (
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
}
_END_OF_TEXT = "{% if not add_generation_prompt and messages[-1]['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
_TAG = re.compile(r"<[^<>\s'\"]+>")


def choose_template(tokenizer: Any, name: str | None, *, offline: bool) -> tuple[Templates, list[str]]:
    """The template, and what to tell the user if it comes to be used."""
    notes = []
    if name is None and not tokenizer.chat_template:
        name = "plain"
        notes.append(
            'The tokenizer has no chat template, so conversations are written as "User: ...\\nAssistant: ...".'
        )
    chosen = tokenizer.chat_template if name is None else _named(tokenizer, name, offline)
    if isinstance(chosen, str) and tokenizer.eos_token and (end := _end_in_plain_text(tokenizer, chosen, name)):
        # A model can be told to stop only at a token.
        if _TAG.fullmatch(end) and end in chosen:
            chosen = chosen.replace(end, tokenizer.eos_token)
            notes.append(f"The tokenizer has no token {quoted(end)}, so {quoted(tokenizer.eos_token)} takes its place.")
        else:
            chosen = chosen.removesuffix("\n") + _END_OF_TEXT
            notes.append(f"The chat template ends an answer with no token, so {quoted(tokenizer.eos_token)} is added.")
    return chosen, notes


def _named(tokenizer: Any, name: str, offline: bool) -> Templates:
    own = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    path = location(name)
    if path.is_file():
        return _from_file(path)
    if name in own:
        return own[name]
    if name in _BUILT_IN:
        # A template has to write the token that the tokenizer would put at the start of other text.
        starts = tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        return "{{ bos_token }}" * starts + _BUILT_IN[name]
    if isinstance(path, Path) and path.is_dir():
        folder = path
    elif path.is_dir() or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(?<!\.jinja)(?<!\.json)", name):
        files = model_files(name, None, offline=offline)
        files.fetch_tokenizer()
        folder = files.folder()
    else:
        raise ShardwiseError(
            f"--chat-template {quoted(name)} is no file. Give a .jinja file, a model that has a template, or one of "
            f"{listed([*own, *_BUILT_IN])}."
        )
    if not (borrowed := transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False).chat_template):
        raise ShardwiseError(f"--chat-template: {quoted(name)} has no chat template. Choose a model that chats.")
    return borrowed


def _from_file(path: AnyPath) -> Templates:
    try:
        with open_text(on_this_host(path), None, str(path)) as file:
            text = "".join(file.blocks())
        found = DECODER.decode(text.strip())["chat_template"] if path.suffix.lower() == ".json" else text
        return found if isinstance(found, str) else {each["name"]: each["template"] for each in found}
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, KeyError, TypeError):
        raise Origin(str(path)).error("this JSON has no `chat_template`. Give the template in a .jinja file.") from None


def _end_in_plain_text(tokenizer: Any, template: str, name: str | None) -> str | None:
    """What ends an answer, if that is not a token. The model's own template need not work, as text does not use it."""
    trial = copy(tokenizer)
    trial.chat_template = template
    if not template.strip() and name is not None:
        raise ShardwiseError(f"--chat-template {quoted(name)} is empty. Give a file with a template in it.")
    first = Conversation(Origin(f"--chat-template {name}"), [], [])
    try:
        ends = TurnEnds(Template(trial, first, date.today()), trial)
    except ShardwiseError:
        if name is not None:
            raise
        return None
    return None if ends.marker.fullmatch(ends.of_text.last) else ends.of_text.last
