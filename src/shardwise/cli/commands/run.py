"""`shardwise run`: start a script on several ranks of this host."""

import argparse
import os
from typing import Any

from shardwise.cli import values
from shardwise.errors import ShardwiseError


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script on several ranks",
        description="Run a script on several ranks of this host, with the environment that torchrun would give it.",
    )
    parser.add_argument("--nproc", type=values.positive_int, metavar="N", help="ranks (default: one per GPU, or 1)")
    parser.add_argument(
        "--grace",
        type=values.non_negative,
        default=30.0,
        metavar="SECONDS",
        help="time the ranks get to end after Ctrl-C or SIGTERM (default: %(default)g)",
    )
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name, as for python -m")
    # One positional that takes the rest: with two, argparse would swallow a `--` meant for the script.
    parser.add_argument("command", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, then its arguments")
    parser.set_defaults(handler=_run)


def _run(args: argparse.Namespace) -> int:
    target, *arguments = args.command[1:] if args.command[0] == "--" else args.command
    if not args.module and not os.path.exists(target):
        raise ShardwiseError(f"There is no script {target}. To run a module, put -m before its name.")

    from shardwise.launch.environment import default_nproc
    from shardwise.launch.processes import Program
    from shardwise.launch.supervisor import launch

    program = Program("module" if args.module else "script", target, arguments)
    return launch(program, nproc=args.nproc or default_nproc(), grace=args.grace)
