"""`shardwise run`: start a script on this host's ranks."""

import argparse
import os
from typing import Any

from shardwise.cli import accelerating, values
from shardwise.errors import ShardwiseError
from shardwise.launch import MOST_RESPAWNS
from shardwise.train.locations import refuse_url

_TORCHRUN_PORT = 29500


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script on several ranks",
        description="Run a script on this host's ranks, with the environment that torchrun would give it.",
        allow_abbrev=False,  # Or an argument of the script's that starts like two of ours would be an error.
    )
    parser.add_argument(
        "--nproc",
        *_spellings("--nproc-per-node"),
        type=values.positive_int,
        metavar="N",
        help="ranks on this host (default: one per GPU, or 1)",
    )
    parser.add_argument(
        "--grace",
        type=values.non_negative,
        default=30.0,
        metavar="SECONDS",
        help="time the ranks get to end after Ctrl-C or SIGTERM (default: %(default)g)",
    )
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name, as for python -m")

    hosts = parser.add_argument_group("several hosts")
    hosts.add_argument("--nnodes", type=values.positive_int, metavar="N", help="hosts (default: 1, or srun's)")
    hosts.add_argument(*_spellings("--node-rank"), type=int, metavar="I", help="this host's number, from 0")
    hosts.add_argument(*_spellings("--master-addr"), metavar="HOST", help="host 0, which holds the job's store")
    hosts.add_argument(*_spellings("--master-port"), type=int, metavar="PORT", help="the store's port")
    hosts.add_argument(*_spellings("--rdzv-endpoint"), metavar="HOST:PORT", help="those two at once")
    hosts.add_argument("--standalone", action="store_true", help="one host, even as one of srun's tasks")

    elastic = parser.add_argument_group("for a script that uses shardwise.Elastic")
    elastic.add_argument("--respawn", action="store_true", help="start a new rank for each that dies")
    elastic.add_argument(
        *_spellings("--max-restarts"), type=values.count, metavar="N", help="the same, at most N times"
    )
    elastic.add_argument("--join", action="store_true", help="add these ranks to the job at --master-addr and -port")
    accelerating.add_options(parser)
    # One positional that takes the rest: with two, argparse would swallow a `--` meant for the script.
    parser.add_argument("command", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, then its arguments")
    parser.set_defaults(handler=_run)


def _spellings(flag: str) -> tuple[str, str]:
    return flag, "--" + flag[2:].replace("-", "_")


def _run(args: argparse.Namespace) -> int:
    target, *arguments = args.command[1:] if args.command[0] == "--" else args.command
    refuse_url("SCRIPT", target)
    if not args.module and not os.path.exists(target):
        raise ShardwiseError(f"There is no script {target}. To run a module, put -m before its name.")
    is_placed = args.nnodes is not None or args.node_rank is not None or args.standalone or args.join
    args.nnodes = args.nnodes or 1
    address, port = _endpoint(args)
    respawns = MOST_RESPAWNS * args.respawn if args.max_restarts is None else args.max_restarts
    prelude = accelerating.prelude(args, is_elastic=bool(respawns or args.join))

    from shardwise.comm.tasks import current_task
    from shardwise.launch.environment import default_nproc
    from shardwise.launch.processes import Program
    from shardwise.launch.rendezvous import LOOPBACK, NodeSpec
    from shardwise.launch.supervisor import launch

    program = Program("module" if args.module else "script", target, arguments, prelude)
    node = NodeSpec(args.nnodes, args.node_rank or 0, address or LOOPBACK, port, args.join)
    if not is_placed and (task := current_task()):
        if not task.one_per_host:
            raise ShardwiseError(
                f"{task.launcher} started {task.size} tasks, and not one on each host, so each would launch a job of "
                "its own. Start one task on each host (srun --ntasks-per-node=1), or run the script with python in "
                "place of `shardwise run`, which makes each task a rank. For separate jobs, pass --standalone."
            )
        node = NodeSpec(task.size, task.rank, address or task.address(), port or task.port())
    return launch(program, nproc=args.nproc or default_nproc(), grace=args.grace, node=node, respawns=respawns)


def _endpoint(args: argparse.Namespace) -> tuple[str | None, int]:
    """A port of 0 is any free one."""
    address, port = args.master_addr, args.master_port
    if args.rdzv_endpoint:
        from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

        try:
            address, port = parse_rendezvous_endpoint(args.rdzv_endpoint, _TORCHRUN_PORT)
        except ValueError as error:
            raise ShardwiseError(f"--rdzv-endpoint is HOST:PORT. {error}") from error
    if port is not None and not 0 <= port < 2**16:
        raise ShardwiseError(f"--master-port is from 1 to 65535, not {port}.")
    if args.standalone and (args.nnodes > 1 or args.join):
        raise ShardwiseError("--standalone is for a job of one host. Leave it out.")
    if args.join and not (address or port):
        raise ShardwiseError("--join needs the job's --master-port, and its --master-addr if that is another host.")
    if not args.join and args.nnodes > 1 and args.node_rank is None:
        raise ShardwiseError(f"With --nnodes {args.nnodes}, give each host its --node-rank, from 0.")
    if not args.join and not 0 <= (args.node_rank or 0) < args.nnodes:
        raise ShardwiseError(f"--node-rank is from 0 to {args.nnodes - 1} with --nnodes {args.nnodes}.")
    return address, port or (_TORCHRUN_PORT if args.nnodes > 1 or args.join else 0)
