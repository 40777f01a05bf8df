"""`shardwise plan`: the memory and traffic of a training run, before it starts."""

import argparse
import re
from typing import Any

from shardwise.cli import values
from shardwise.errors import require_extra
from shardwise.launch.console import printable
from shardwise.train.settings import Settings

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?([kmgt])(i?)b?", re.IGNORECASE | re.ASCII)


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "plan",
        help="work out the memory that training needs",
        usage="%(prog)s MODEL --ranks N [--memory 80GB] [options]",
        description="From a causal language model's config alone, show each rank's memory and traffic under every "
        "strategy and option, and the flags of `shardwise train` for the fastest that fits.",
    )
    number = values.positive_int
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, a folder, or a config.json")
    add("--revision", metavar="REV", help="a branch, tag or commit of a name on the hub (default: main)")
    add("--ranks", required=True, type=number, metavar="N", help="devices, over all hosts")
    add("--memory", type=_size, metavar="SIZE", help="of one device, such as 80GB or 24GiB")
    add("--host-memory", type=_size, metavar="SIZE", help="that one rank may fill by offloading (default: no limit)")
    add("--microbatches", type=number, default=1, metavar="K", help="that a rank runs in a step (default: 1)")

    add = parser.add_argument_group("as for `shardwise train`").add_argument
    dtypes = ("fp32", "bf16", "fp16")
    add("--strategy", type=values.strategy, metavar="NAME", help="plan for this one only (default: all)")
    add("--precision", choices=dtypes, default="bf16", help="to compute in (default: bf16)")
    add("--reduce-dtype", choices=dtypes, default="fp32", help="to sum gradients in (default: fp32)")
    add("--seq-len", type=number, metavar="L", help="tokens in a sequence (default: 2048, or the model's)")
    tokens = Settings.micro_batch_tokens
    add("--micro-batch-tokens", type=number, default=tokens, metavar="T", help=f"run at once (default: {tokens})")
    add("--lora-rank", type=values.count, default=0, metavar="R", help="train adapters of this rank, on all layers")
    add("--replicas", type=number, default=1, metavar="N", help="copies of the model, each split over its ranks")
    parser.set_defaults(handler=_plan)


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if match and (count := float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2].lower()) + 1)) >= 1:
        return round(count)
    raise argparse.ArgumentTypeError(f"expected a size with its unit, such as 80GB or 24GiB, not {text!r}")


def _plan(args: argparse.Namespace) -> int:
    require_extra("train", "transformers", *["peft"] * bool(args.lora_rank))
    shared = ("model", "precision", "reduce_dtype", "seq_len", "micro_batch_tokens", "lora_rank", "replicas")
    settings = Settings(data="", out="", **{name: getattr(args, name) for name in shared})

    from shardwise.plan import report, skeleton
    from shardwise.plan.search import Limits, Planner

    model = skeleton.build(settings, args.revision)
    planner = Planner(model, settings, microbatches=args.microbatches, strategy=args.strategy)
    limits = Limits(args.memory, args.host_memory)
    print(printable(report.overview(planner, args.ranks, limits)), end="\n\n", flush=True)
    print(report.advice(planner, args.ranks, limits))
    return 0
