"""`shardwise export`: a step that a run has kept, as a Hugging Face model."""

import argparse
from typing import Any

from shardwise.cli.training import DTYPE_NAMES
from shardwise.errors import require_extra


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "export",
        help="export a step that `train` or `grpo` has kept",
        usage="%(prog)s RUN --out DIR [options]",
        description="Write a kept step of a run as a Hugging Face model, with its tokenizer and chat template.",
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="the folder or URL that was --out to the run")
    add("--out", required=True, metavar="DIR", help="a new or empty folder, or its URL")
    add("--step", metavar="N|best", help="which one (default: the newest)")
    add("--adapter", action="store_true", help="write LoRA's adapter alone, in place of merging it")
    add("--dtype", choices=DTYPE_NAMES, help="(default: as for the run's own export)")
    add("--model", metavar="MODEL", help="the model that the run began from, if it has moved")
    parser.set_defaults(handler=_export)


def _export(args: argparse.Namespace) -> int:
    require_extra("train", "transformers", "peft")

    from shardwise.train.exporting import export_step

    export_step(args.run, args.step, args.out, model=args.model, dtype=args.dtype, adapter=args.adapter)
    return 0
