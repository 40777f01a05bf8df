"""`shardwise status`: what the ranks of this user's running jobs are doing."""

import argparse
from typing import Any

from shardwise.cli import values
from shardwise.terminal import printable


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "status",
        help="show what the ranks of a running job are doing",
        description="Show every rank's step, phase, memory and lag, for your jobs that have a rank on this host.",
    )
    text = "only the job of this process: a rank, or a launcher of ranks (default: all your jobs)"
    parser.add_argument("pid", nargs="?", type=values.positive_int, metavar="PID", help=text)
    parser.add_argument("--stacks", action="store_true", help="add the ranks' Python stacks, equal ones once")
    parser.set_defaults(handler=_status)


def _status(args: argparse.Namespace) -> int:
    from shardwise.diagnosis.status import describe, find_listeners, read_jobs

    jobs = read_jobs(find_listeners(args.pid), with_stacks=args.stacks)
    print(printable("\n\n".join(describe(job, with_stacks=args.stacks) for job in jobs)))
    return 0
