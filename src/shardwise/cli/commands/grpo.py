"""`shardwise grpo`: improve a causal language model against reward functions."""

import argparse
from functools import partial
from typing import Any

from shardwise.cli import training, values
from shardwise.cli.training import refuse_idle
from shardwise.errors import ShardwiseError, require_extra
from shardwise.grpo.settings import IMPORTANCE_MODES, LOCAL_ENGINES, GrpoSettings
from shardwise.train.locations import checked, refuse_url

_option = partial(training.option, defaults=GrpoSettings)
_FUNCTION = "FILE.py:FUNCTION"


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "grpo",
        help="train a causal language model against reward functions",
        usage="%(prog)s MODEL PROMPTS... --reward FILE.py:FUNCTION --out DIR [options]\n"
        "       %(prog)s --config FILE [options]",
        description="Reinforcement learning with GRPO. Run the same command again to resume.",
    )
    training.add_inputs(parser, "PROMPTS")
    _rewards(parser)
    training.add_batches(parser, "prompts", "drop prompts that leave a completion no room within this many tokens")
    _generation(parser)
    _loss(parser)
    training.add_optimizer(parser, "1e-6, or 1e-5 with LoRA")
    training.add_lora(parser)
    logging = training.add_evaluation(parser, "PROMPTS", "highest held-out reward")
    _option(logging, "--log-samples", values.count, "completions of each batch to write down; 0 for none", "N")
    training.add_saving(parser)
    training.add_engine(parser)
    training.add_recovery(parser)
    parser.set_defaults(handler=_grpo)


def _rewards(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("rewards and tools")
    add = partial(group.add_argument, action="append", default=argparse.SUPPRESS)
    add("--reward", metavar=_FUNCTION, help="a function that scores completions; give it again for a sum of several")
    text = "one for each --reward, in their order (default: 1 each)"
    add("--reward-weight", dest="reward_weights", type=values.number, metavar="X", help=text)
    add("--tool", dest="tools", metavar=_FUNCTION, help="a function that the model may call; give it again for more")
    _option(group, "--max-turns", values.positive_int, "most turns of the model in an episode with tools", "N")


def _generation(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generation")
    _option(group, "--generations", values.positive_int, "completions of each prompt, which are compared", "G")
    _option(group, "--max-new-tokens", values.positive_int, "most tokens in a completion", "T")
    _option(group, "--temperature", values.positive, "to sample at", "X")
    _option(group, "--top-p", values.probability, "sample among the likeliest tokens that add up to this", "P")
    text = "what generates: embedded, vllm, or a vLLM server's URL; give it again for more servers (default: embedded)"
    group.add_argument("--engine", action=_AddEngine, default=argparse.SUPPRESS, metavar="NAME|URL", help=text)
    _option(group, "--via", str, "a folder or a bucket's URL, through which the servers get the weights", "DIR")
    text = "batches that the servers may generate ahead, while the ranks train"
    _option(group, "--max-staleness", values.count, text, "N")
    _option(group, "--tp", values.positive_int, "ranks that share one copy of the engine's model", "N")
    _option(group, "--engine-memory", values.fraction, "most of each GPU that vLLM takes while it generates", "X")
    _option(group, "--no-verify", bool, "do not check at each step that the engine has the trainer's weights")


def _loss(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("loss")
    _option(group, "--kl", values.non_negative, "weight of the KL divergence from MODEL, which is TRL's beta", "X")
    _option(group, "--updates", values.positive_int, "steps to take on each batch", "N")
    _option(group, "--clip-low", values.fraction, "with --updates, clip a token's ratio at 1 less this", "X")
    _option(group, "--clip-high", values.non_negative, "and at 1 plus this (default: --clip-low)", "X")
    text = "weigh each token by the trainer's probability over the engine's (default: truncate with --max-staleness)"
    _option(group, "--importance", IMPORTANCE_MODES, text)
    _option(group, "--importance-cap", values.at_least_one, "the weight above which it is truncated or masked", "X")
    _option(group, "--mask-truncated", bool, "do not learn from completions that were cut short")


class _AddEngine(argparse.Action):
    """Servers add up, and otherwise the last one given holds."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        before = getattr(namespace, self.dest, LOCAL_ENGINES[0])
        setattr(namespace, self.dest, value if {before, value} & set(LOCAL_ENGINES) else f"{before},{value}")


def _grpo(args: argparse.Namespace) -> int:
    settings = training.settings_from(args, GrpoSettings)
    _check_functions(settings)
    _check_engine(settings)
    _check_loss(settings)
    settings.check_pairs()
    if settings.engine == "vllm":
        require_extra("vllm", "vllm")

    from shardwise.grpo.job import GrpoJob

    return training.run(args, settings, GrpoJob)


def _check_functions(settings: GrpoSettings) -> None:
    for flag, specs in (("--reward", settings.reward), ("--tool", settings.tools)):
        for spec in specs:
            refuse_url(flag, spec)
    refuse_idle(settings, ["max_turns"], unless=bool(settings.tools), needs="--tool")


def _check_engine(settings: GrpoSettings) -> None:
    if settings.urls:
        _check_servers(settings.urls)
    refuse_idle(settings, ["engine_memory"], unless=settings.engine == "vllm", needs="--engine vllm")
    refuse_idle(settings, ["via", "max_staleness"], unless=bool(settings.urls), needs="--engine URL")
    refuse_idle(settings, ["tp"], unless=not settings.urls, needs="--engine embedded or vllm. A server has its own")
    if settings.urls and not checked(settings.via or ""):
        raise ShardwiseError("--engine URL needs --via: a folder or a bucket that the ranks and the servers can reach.")


def _check_servers(urls: list[str]) -> None:
    from shardwise.rollout.requests import checked_urls

    try:
        checked_urls(urls)
    except ShardwiseError:
        raise ShardwiseError(
            "--engine takes embedded, vllm, or the URLs of servers, such as http://127.0.0.1:8000, with no user, "
            "password or query. Put the key in VLLM_API_KEY."
        ) from None


def _check_loss(settings: GrpoSettings) -> None:
    if settings.generations < 2:
        raise ShardwiseError("--generations must be at least 2: a completion is judged against the others.")
    clips = ["clip_low", "clip_high"]
    refuse_idle(settings, clips, unless=settings.updates > 1, needs="--updates 2 or more. With one, the ratio is 1")
    needs = "--importance truncate or mask"
    refuse_idle(settings, ["importance_cap"], unless=settings.importance_mode != "none", needs=needs)
