"""`shardwise grpo`: improve a causal language model against a reward function."""

import argparse
from functools import partial
from typing import Any

from shardwise.cli import training, values
from shardwise.errors import ShardwiseError, require_extra
from shardwise.grpo.settings import GrpoSettings
from shardwise.train.locations import refuse_url

_option = partial(training.option, defaults=GrpoSettings)


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "grpo",
        help="train a causal language model against a reward function",
        usage="%(prog)s MODEL PROMPTS... --reward FILE.py:FUNCTION --out DIR [options]\n"
        "       %(prog)s --config FILE [options]",
        description="Reinforcement learning with GRPO. Run the same command again to resume.",
    )
    training.add_inputs(parser, "PROMPTS")
    parser.add_argument(
        "--reward",
        default=argparse.SUPPRESS,
        metavar="FILE.py:FUNCTION",
        help="a function of `completion` that returns a number",
    )
    training.add_batches(parser, "prompts")
    _generation(parser)
    training.add_optimizer(parser, "1e-6, or 1e-5 with LoRA")
    training.add_lora(parser)
    training.add_reports(training.add_saving(parser))
    training.add_engine(parser)
    parser.set_defaults(handler=_grpo)


def _generation(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generation")
    _option(group, "--generations", values.positive_int, "completions of each prompt, which are compared", "G")
    _option(group, "--max-new-tokens", values.positive_int, "most tokens in a completion", "T")
    _option(group, "--temperature", values.positive, "to sample at", "X")
    _option(group, "--engine", ("embedded", "vllm"), "what generates")
    _option(group, "--tp", values.positive_int, "ranks that share one copy of the engine's model", "N")
    _option(group, "--engine-memory", values.fraction, "most of each GPU that vLLM takes while it generates", "X")
    _option(group, "--no-verify", bool, "do not check at each step that the engine has the trainer's weights")


def _grpo(args: argparse.Namespace) -> int:
    settings = training.settings_from(args, GrpoSettings)
    refuse_url("--reward", settings.reward)
    if settings.generations < 2:
        raise ShardwiseError("--generations must be at least 2: a completion is judged against the others.")
    if settings.engine == "vllm":
        require_extra("vllm", "vllm")
    elif settings.engine_memory != GrpoSettings.engine_memory:
        raise ShardwiseError("--engine-memory needs --engine vllm.")

    from shardwise.grpo.job import GrpoJob

    return training.run(args, settings, GrpoJob)
