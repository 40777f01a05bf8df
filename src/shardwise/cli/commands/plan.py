"""`shardwise plan`: the memory and traffic of a training run, before it starts."""

import argparse
from contextlib import suppress
from dataclasses import fields
from typing import Any

from shardwise.cli import values
from shardwise.cli.training import DTYPE_NAMES
from shardwise.errors import ShardwiseError, require_extra
from shardwise.plan.request import Request
from shardwise.terminal import printable
from shardwise.train.locations import refuse_url
from shardwise.train.settings import OPTIMIZERS, QUANTIZATIONS


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "plan",
        help="work out the memory that training needs",
        usage="%(prog)s MODEL --ranks N [--memory 80GB] [options]",
        description="From a causal language model's config alone, show each rank's memory and traffic under every "
        "strategy and option, and the flags of `shardwise train` for the fastest that fits. If none does, show the "
        "smallest changes that would do.",
    )
    number = values.positive_int
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, a folder, or a config.json")
    add("--revision", metavar="REV", help="a branch, tag or commit of a name on the hub (default: main)")
    add("--ranks", required=True, type=number, metavar="N", help="devices, over all hosts")
    add("--memory", type=_size, metavar="SIZE", help="of one device, such as 80GB or 24GiB")
    add("--host-memory", type=_size, metavar="SIZE", help="of one host, for all its ranks (default: no limit)")
    local = Request.ranks_per_host
    add("--ranks-per-host", type=number, default=local, metavar="N", help=f"devices in a host (default: up to {local})")
    add("--microbatches", type=number, default=1, metavar="K", help="that a rank runs in a step (default: 1)")

    add = parser.add_argument_group("as for `shardwise train`").add_argument
    add("--strategy", type=values.strategy, metavar="NAME", help="plan for this one only (default: all)")
    add("--precision", choices=DTYPE_NAMES, default="bf16", help="to compute in (default: bf16)")
    add("--reduce-dtype", choices=DTYPE_NAMES, default="fp32", help="to sum gradients in (default: fp32)")
    add("--seq-len", type=number, metavar="L", help="tokens in a sequence (default: 2048, or the model's)")
    tokens = Request.micro_batch_tokens
    add("--micro-batch-tokens", type=number, default=tokens, metavar="T", help=f"run at once (default: {tokens})")
    add("--optimizer", choices=OPTIMIZERS, default=Request.optimizer, help=f"(default: {Request.optimizer})")
    add("--lora-rank", type=values.count, default=0, metavar="R", help="train adapters of this rank, on all layers")
    add("--quantize", choices=QUANTIZATIONS, help="keep the frozen linear layers in 4 bits; needs --lora-rank")
    add("--replicas", type=number, metavar="N", help="copies of the model (default: 1, or one for each host)")
    add("--context", type=number, metavar="N", help="ranks that split each sequence (default: the best)")
    add("--tensor", type=number, metavar="N", help="ranks that divide each layer (default: the best within a host)")
    add("--expert", type=number, metavar="N", help="ranks over which experts are dealt (default: the best)")
    add("--tile-tokens", type=values.count, default=0, metavar="T", help="in a feed-forward layer (default: if needed)")
    add("--offload-inputs", action="store_true", help="of recomputed blocks, to the host (default: if needed)")
    add("--keep", type=values.count, default=Request.keep, metavar="N", help="checkpoints to keep; 0 saves none")
    parser.set_defaults(handler=_plan)


def _size(text: str) -> int:
    """A bare number is refused, as `--memory 80` would mean 80 bytes."""
    with suppress(argparse.ArgumentTypeError):
        if not text.strip()[-1:].isdigit() and (count := values.size(text)):
            return count
    raise argparse.ArgumentTypeError(f"expected a size with its unit, such as 80GB or 24GiB, not {text!r}")


def _plan(args: argparse.Namespace) -> int:
    refuse_url("MODEL of `shardwise plan`, which needs only its config.json,", args.model)
    require_extra("train", "transformers", *["peft"] * bool(args.lora_rank))
    request = Request(**{field.name: getattr(args, field.name) for field in fields(Request)})
    request.settings.check_ranks(request.ranks)
    if request.quantize and not request.lora_rank:
        raise ShardwiseError("--quantize needs --lora-rank.")

    from shardwise.plan import report
    from shardwise.plan.changes import smallest_changes
    from shardwise.plan.dimensions import arranged
    from shardwise.plan.search import Planner
    from shardwise.plan.skeleton import Skeleton, read_config

    skeleton = Skeleton(read_config(request), request)
    if (request.context or 1) > 1 and not skeleton.can_split:
        raise ShardwiseError(
            f"{request.model} may have blocks that cannot be split, so no plan can be made for --context. Leave it out."
        )
    planner = arranged(Planner(skeleton, request))
    print(printable(report.overview(planner)), end="\n\n", flush=True)
    if way := planner.fastest():
        print(report.advice(planner, way))
        return 0
    changes = smallest_changes(planner)
    print(report.alternatives(changes), end="\n\n", flush=True)
    raise ShardwiseError(report.verdict(planner, changes))
