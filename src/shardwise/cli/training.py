"""The options that `train` and `grpo` share, and the settings that they stand for."""

import argparse
from dataclasses import fields
from typing import Any, TypeVar

from shardwise.cli import values
from shardwise.errors import ShardwiseError, require_extra
from shardwise.train.settings import Settings

AnySettings = TypeVar("AnySettings", bound=Settings)

_DTYPES = ("fp32", "bf16", "fp16")


def option(
    group: Any, flag: str, kind: Any, text: str, metavar: str | None = None, *, defaults: type = Settings
) -> None:
    """Add the option for a field of `defaults`. `kind` is a type from `values`, a tuple of choices, or `bool`."""
    name = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
    default = getattr(defaults, name)
    if kind is bool:
        group.add_argument(flag, dest=name, action="store_false" if default else "store_true", help=text)
        return
    how = {"choices": kind} if isinstance(kind, tuple) else {"type": kind, "metavar": metavar}
    group.add_argument(flag, default=default, help=text if default is None else f"{text} (default: {default})", **how)


def add_inputs(parser: argparse.ArgumentParser, data: str) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("data", metavar=data, help="a file, a folder of files, or a data set on the hub")
    parser.add_argument("--out", required=True, metavar="DIR", help="where the model, metrics and checkpoints go")
    parser.add_argument("--nproc", type=values.positive_int, metavar="N", help="ranks (default: one per GPU, or 1)")


def add_batches(parser: argparse.ArgumentParser, items: str) -> None:
    group = parser.add_argument_group("length and batches")
    option(group, "--steps", values.positive_int, "steps to take, going round the data as often as needed", "S")
    option(group, "--epochs", values.positive, "passes over the data (default: 1, unless --steps is given)", "E")
    option(group, "--batch-size", values.positive_int, f"{items} in a step, over all ranks", "B")
    option(group, "--seq-len", values.positive_int, "most tokens in a sequence (default: 2048, or the model's)", "L")
    option(group, "--seed", values.seed, "for the order of the data, and all else that is random", "K")


def add_optimizer(parser: argparse.ArgumentParser, default_lr: str) -> None:
    group = parser.add_argument_group("optimizer (AdamW)")
    option(group, "--lr", values.non_negative, f"peak learning rate (default: {default_lr})", "X")
    option(group, "--warmup-steps", values.count, "steps over which the rate climbs to its peak", "S")
    option(group, "--schedule", ("constant", "linear", "cosine"), "how the rate decays after that")
    option(group, "--min-lr-ratio", values.fraction, "share of the peak that it decays to", "X")
    option(group, "--weight-decay", values.non_negative, "on matrices, not on biases or norms", "X")
    option(group, "--max-grad-norm", values.non_negative, "clip gradients to this norm; 0 for no clipping", "X")


def add_lora(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("LoRA")
    option(group, "--lora-rank", values.count, "train adapters of this rank; 0 trains all weights", "R")
    option(group, "--lora-alpha", values.positive, "their scale (default: twice the rank)", "X")
    option(group, "--lora-targets", str, "modules to adapt, such as q_proj,v_proj", "NAMES")
    return group


def add_saving(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("saving")
    period = group.add_mutually_exclusive_group()
    option(period, "--save-minutes", values.positive, "minutes between checkpoints", "M")
    option(period, "--save-every", values.positive_int, "steps between checkpoints, instead", "S")
    option(group, "--keep", values.count, "checkpoints to keep; 0 saves none", "N")
    option(group, "--export-dtype", _DTYPES, "of DIR/model (default: fp32 if training is, else as MODEL)")
    return group


def add_engine(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("memory and speed (these may change when a run is resumed)")
    split = "what is split: full, grads, optimizer or none (ZeRO-3, 2, 1, or as DDP); or Megatron's name for it"
    option(group, "--strategy", values.strategy, split, "NAME")
    option(group, "--replicas", values.positive_int, "copies of the model, each split over its share of ranks", "N")
    option(group, "--precision", ("auto", *_DTYPES), "to compute in; auto is bf16 on GPUs, fp32 on the CPU")
    option(group, "--reduce-dtype", _DTYPES, "to sum gradients in")
    option(group, "--grad-dtype", _DTYPES[:2], "to keep the summed gradients in")
    option(group, "--residual", bool, "keep each fp32 master as its bf16 weight and 16 more bits; implies bf16")
    host = group.add_mutually_exclusive_group()
    option(host, "--offload", bool, "keep weights, gradients and optimizer state on the host")
    option(host, "--offload-state", values.share, "share of the optimizer's state to keep and update there", "X")
    option(group, "--micro-batch-tokens", values.positive_int, "most tokens that a rank runs at once", "T")
    option(group, "--micro-batch-size", values.positive_int, "most sequences that a rank runs at once", "B")
    option(group, "--no-packing", bool, "pad sequences of like length, in place of putting them end to end")
    option(group, "--recompute", bool, "recompute activations in backward, to save memory")
    option(group, "--compile", bool, "run the model's blocks under torch.compile")
    option(group, "--bucket-mib", values.non_negative, "let small blocks share a collective, up to this size", "MIB")
    option(group, "--no-prefetch", bool, "do not gather weights ahead of their use")
    option(group, "--no-overlap", bool, "do not overlap gradient reduces with backward")
    option(group, "--lockstep", bool, "promise that every input runs the same modules, which saves some messages")
    option(group, "--timeout", values.positive, "longest wait for another rank", "SECONDS")


def settings_from(args: argparse.Namespace, kind: type[AnySettings]) -> AnySettings:
    """Raise if they contradict each other, or need a package that is missing."""
    settings = kind(**{field.name: getattr(args, field.name) for field in fields(kind) if field.name in args})
    _refuse_idle_options(settings)
    optional = ["peft"] * bool(settings.lora_rank) + ["tensorboard"] * settings.tensorboard
    require_extra("train", "transformers", "datasets", "matplotlib", "tqdm", *optional)
    return settings


def _refuse_idle_options(settings: Settings) -> None:
    """An option that would do nothing means that the run would not be the one the user has in mind."""
    if not (settings.model and settings.data and settings.out):
        raise ShardwiseError("MODEL, DATA and --out must not be empty.")
    if settings.eval_every and not (settings.eval_data or settings.eval_fraction):
        raise ShardwiseError("--eval-every needs held-out data: add --eval-data or --eval-fraction.")
    if settings.save_every and not settings.keep:
        raise ShardwiseError("--save-every does nothing with --keep 0.")
    if settings.residual and settings.precision not in ("auto", "bf16"):
        raise ShardwiseError(f"--residual works only in bf16. Leave out --precision {settings.precision}.")
    if settings.grad_dtype == "bf16" and settings.precision == "fp16":
        raise ShardwiseError("The loss scaler of --precision fp16 needs fp32 gradients. Leave out --grad-dtype bf16.")
    for name in ("copies_on_host", "min_ranks", "respawn"):
        if settings.copies == 1 and getattr(settings, name) != getattr(Settings, name):
            raise ShardwiseError(f"--{name.replace('_', '-')} needs --copies 2.")
    for name in ("lora_alpha", "lora_dropout", "lora_targets"):
        if not settings.lora_rank and getattr(settings, name) != getattr(Settings, name):
            raise ShardwiseError(f"--{name.replace('_', '-')} needs --lora-rank.")
