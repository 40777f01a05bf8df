"""Find the command, run it, and turn whatever goes wrong into one short message."""

import argparse
import pkgutil
import re
import signal
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from shardwise import __version__
from shardwise.cli import commands
from shardwise.errors import ShardwiseError
from shardwise.launch.console import TRACEBACK_VARIABLE, describe, say, wants_tracebacks

_SECRETS_OF_A_URL = re.compile(r"(?<=://)\S*(?=@)|(?<=\?)\S*=\S*")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = _SECRETS_OF_A_URL.sub("...", message) if "://" in message else message  # It quotes what it refuses.
        say(f"{self.prog}: {message} (see `{self.prog} --help`)")
        raise SystemExit(2)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="shardwise",
        description="Train PyTorch models that are too big for one device.",
        epilog=f"Set {TRACEBACK_VARIABLE}=1 to see the full traceback of an error.",
    )
    parser.add_argument("--version", action="version", version=f"shardwise {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(commands.__path__):
        import_module(f"{commands.__name__}.{module.name}").add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = build_parser().parse_args(argv)
        return args.handler(args)
    except KeyboardInterrupt:
        say("shardwise: interrupted")
        return 128 + signal.SIGINT
    except Exception as error:
        hint = ""
        if wants_tracebacks():
            say(traceback.format_exc())
        elif not isinstance(error, ShardwiseError | OSError):
            hint = f" (set {TRACEBACK_VARIABLE}=1 for the traceback)"
        say(f"shardwise: {describe(error)}{hint}")
        return 1
