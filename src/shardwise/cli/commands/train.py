"""`shardwise train`: fine-tune a Hugging Face causal language model."""

import argparse
from typing import Any

from shardwise.cli import training, values
from shardwise.cli.training import option
from shardwise.train.settings import Settings


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "train",
        help="fine-tune a causal language model",
        usage="%(prog)s MODEL DATA... --out DIR [options]\n       %(prog)s --config FILE [options]",
        description="Fine-tune a Hugging Face causal language model. Run the same command again to resume.",
    )
    training.add_inputs(parser, "DATA")
    batches = training.add_batches(
        parser, "sequences", "cut longer rows to this (default: cut none, and text into 2048)"
    )
    option(batches, "--batch-tokens", values.tokens, "tokens of plain text in a step, in place of --batch-size", "T")
    option(batches, "--max-tokens", values.tokens, "tokens to train on in all, such as 10B; needs --batch-tokens", "T")
    training.add_optimizer(parser, "2e-5, or 2e-4 with LoRA")
    option(training.add_lora(parser), "--lora-dropout", values.fraction, "dropout on their inputs", "P")
    training.add_evaluation(parser, "DATA", "lowest held-out loss")
    training.add_saving(parser)
    text = "multiply in float8 in linear layers, with torchao; the CPU emulates it"
    option(training.add_engine(parser), "--float8", bool, text)
    training.add_recovery(parser)
    parser.set_defaults(handler=_train)


def _train(args: argparse.Namespace) -> int:
    settings = training.settings_from(args, Settings)

    from shardwise.train.job import Job

    return training.run(args, settings, Job)
