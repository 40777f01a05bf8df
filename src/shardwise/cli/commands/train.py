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
    batches = training.add_batches(parser, "sequences")
    option(batches, "--batch-tokens", values.tokens, "tokens of plain text in a step, in place of --batch-size", "T")
    option(batches, "--max-tokens", values.tokens, "tokens to train on in all, such as 10B; needs --batch-tokens", "T")
    training.add_optimizer(parser, "2e-5, or 2e-4 with LoRA")
    option(training.add_lora(parser), "--lora-dropout", values.fraction, "dropout on their inputs", "P")
    _evaluation(parser)
    training.add_saving(parser)
    text = "multiply in float8 in linear layers, with torchao; the CPU emulates it"
    option(training.add_engine(parser), "--float8", bool, text)
    _recovery(parser)
    parser.set_defaults(handler=_train)


def _evaluation(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("evaluation and logging")
    text = "held-out data, in any form that DATA can take; each is reported"
    group.add_argument("--eval-data", nargs="+", action="extend", default=argparse.SUPPRESS, metavar="DATA", help=text)
    option(group, "--eval-fraction", values.fraction, "share of DATA to hold out, instead", "F")
    option(group, "--eval-every", values.positive_int, "steps between evaluations, besides at start and end", "S")
    option(group, "--keep-best", bool, "keep the step with the lowest held-out loss, and export that one")
    option(group, "--patience", values.positive_int, "stop after this many evaluations with no new best; keeps it", "N")
    training.add_reports(group)


def _recovery(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("losing ranks")
    option(group, "--copies", values.positive_int, "ranks that hold each shard; with 2, the run outlives a rank", "N")
    option(group, "--copies-on-host", bool, "keep the shard replicas in host memory")
    option(group, "--min-ranks", values.positive_int, "with fewer ranks than this, save and stop", "N")
    option(group, "--max-evictions", values.count, "make a rank that is steadily slow leave, at most N times", "N")
    option(group, "--respawn", bool, "start a new rank for each that dies")


def _train(args: argparse.Namespace) -> int:
    settings = training.settings_from(args, Settings)

    from shardwise.train.job import Job

    return training.run(args, settings, Job)
