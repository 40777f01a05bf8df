"""`--config FILE`: a command's options from YAML. Each value goes through the same check as its flag's."""

import argparse
import difflib
import re
from typing import Any

import yaml

from shardwise.errors import ShardwiseError
from shardwise.train.data_source import sources_of
from shardwise.train.locations import location

_TRUTHS = {**dict.fromkeys(("true", "yes", "on"), True), **dict.fromkeys(("false", "no", "off"), False)}
_NOT_KEYS = ("help", "config")
# By spelling alone, `num_iterations` would be taken for `generations`.
_TRL_KEYS = {
    "beta": "kl",
    "epsilon": "clip-low",
    "epsilon-high": "clip-high",
    "learning-rate": "lr",
    "mask-truncated-completions": "mask-truncated",
    "max-completion-length": "max-new-tokens",
    "max-steps": "steps",
    "num-iterations": "updates",
    "output-dir": "out",
    "reward-funcs": "reward",
}


class _Loader(yaml.SafeLoader):
    """Leaves every value but null as text. YAML would make a number of revision 0123, and false of the column No."""

    yaml_implicit_resolvers: Any = {}  # noqa: RUF012

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key for key, _ in node.value if isinstance(key.value, str)]
        names = [_spelled(key.value) for key in keys]
        for at, key in enumerate(keys):
            if names[at] in names[:at]:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), [*"~nN", ""])
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def read_config(path: str, parser: argparse.ArgumentParser) -> dict[str, Any]:
    """By `dest`. A null stands for the default."""
    actions = {
        name.removeprefix("--"): action
        for action in parser._actions
        for name in action.option_strings or [action.dest]
        if action.dest not in _NOT_KEYS
    }
    options: dict[str, Any] = {}
    for key, value in _load(path).items():
        if (action := actions.get(name := _spelled(str(key)))) is None:
            ours = _TRL_KEYS.get(name)
            close = [ours] if ours in actions else difflib.get_close_matches(name, actions, n=1)
            cure = f"Did you mean `{close[0]}`?" if close else f"The keys are the flags of `{parser.prog} --help`."
            raise ShardwiseError(f"{path}: `{key}` is not an option. {cure}")
        try:
            if value is not None:
                options[action.dest] = _value(action, value)
        except (argparse.ArgumentTypeError, ShardwiseError) as error:
            raise ShardwiseError(f"{path}: `{key}`: {error}") from None
    return options


def _load(path: str) -> dict[Any, Any]:
    try:
        with location(path).open("rb") as file:
            loaded = yaml.load(file, _Loader)
    except OSError as error:
        raise ShardwiseError(f"--config: cannot read {path}: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        line = f", line {mark.line + 1}" if mark else ""
        reason = problem or str(error).splitlines()[0]
        raise ShardwiseError(f"{path}{line}: {reason}. Write YAML in UTF-8, and indent with spaces.") from None
    if not isinstance(loaded, dict | None):
        raise ShardwiseError(f"{path} holds no options. Write one to a line, as in `batch-size: 16`.")
    return loaded or {}


def _spelled(key: str) -> str:
    return key.strip().removeprefix("--").replace("_", "-")


def _value(action: argparse.Action, value: Any) -> Any:
    if action.dest in ("data", "eval_data"):
        return sources_of(value)
    if isinstance(action, argparse._AppendAction) and action.dest != "report_to":
        return tuple(_one_value(action, each) for each in (value if isinstance(value, list) else [value]))
    if (
        isinstance(value, list)
        and action.dest in ("report_to", "lora_targets", "engine")
        and all(isinstance(each, str) for each in value)
    ):
        value = ",".join(value)
    return _one_value(action, value)


def _one_value(action: argparse.Action, value: Any) -> Any:
    if not isinstance(value, str):
        raise argparse.ArgumentTypeError("expected one value, not a list or a mapping")
    if action.nargs == 0:
        if value.lower() not in _TRUTHS:
            raise argparse.ArgumentTypeError(f"expected true or false, not {value!r}")
        return _TRUTHS[value.lower()] == action.const
    if action.choices and value not in action.choices:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(action.choices)}, not {value!r}")
    return action.type(value) if callable(action.type) else value
