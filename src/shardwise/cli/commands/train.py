"""`shardwise train`: fine-tune a Hugging Face causal language model."""

import argparse
from dataclasses import fields
from typing import Any

from shardwise.cli import values
from shardwise.errors import ShardwiseError, require_extra
from shardwise.train.settings import Settings

_DTYPES = ("fp32", "bf16", "fp16")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "train",
        help="fine-tune a causal language model",
        usage="%(prog)s MODEL DATA --out DIR [options]",
        description="Fine-tune a Hugging Face causal language model. Run the same command again to resume.",
    )
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("data", metavar="DATA", help="a file, a folder of files, or a data set on the hub")
    parser.add_argument("--out", required=True, metavar="DIR", help="where the model, metrics and checkpoints go")
    parser.add_argument("--nproc", type=values.positive_int, metavar="N", help="ranks (default: one per GPU, or 1)")
    for add_group in (_batches, _optimizer, _lora, _evaluation, _saving, _engine):
        add_group(parser)
    parser.set_defaults(handler=_train)


def _option(group: Any, flag: str, kind: Any, text: str, metavar: str | None = None) -> None:
    """Add the option for a field of `Settings`. `kind` is a type from `values`, a tuple of choices, or `bool`."""
    name = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
    default = getattr(Settings, name)
    if kind is bool:
        group.add_argument(flag, dest=name, action="store_false" if default else "store_true", help=text)
        return
    how = {"choices": kind} if isinstance(kind, tuple) else {"type": kind, "metavar": metavar}
    group.add_argument(flag, default=default, help=text if default is None else f"{text} (default: {default})", **how)


def _batches(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("length and batches")
    _option(group, "--steps", values.positive_int, "steps to take, going round the data as often as needed", "S")
    _option(group, "--epochs", values.positive, "passes over the data (default: 1, unless --steps is given)", "E")
    _option(group, "--batch-size", values.positive_int, "sequences in a step, over all ranks", "B")
    _option(group, "--seq-len", values.positive_int, "most tokens in a sequence (default: 2048, or the model's)", "L")
    _option(group, "--seed", values.seed, "for the order of samples, dropout and LoRA's start", "K")


def _optimizer(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("optimizer (AdamW)")
    _option(group, "--lr", values.non_negative, "peak learning rate (default: 2e-5, or 2e-4 with LoRA)", "X")
    _option(group, "--warmup-steps", values.count, "steps over which the rate climbs to its peak", "S")
    _option(group, "--schedule", ("constant", "linear", "cosine"), "how the rate decays after that")
    _option(group, "--min-lr-ratio", values.fraction, "share of the peak that it decays to", "X")
    _option(group, "--weight-decay", values.non_negative, "on matrices, not on biases or norms", "X")
    _option(group, "--max-grad-norm", values.non_negative, "clip gradients to this norm; 0 for no clipping", "X")


def _lora(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("LoRA")
    _option(group, "--lora-rank", values.count, "train adapters of this rank; 0 trains all weights", "R")
    _option(group, "--lora-alpha", values.positive, "their scale (default: twice the rank)", "X")
    _option(group, "--lora-dropout", values.fraction, "dropout on their inputs", "P")
    _option(group, "--lora-targets", str, "modules to adapt, such as q_proj,v_proj", "NAMES")


def _evaluation(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("evaluation and logging")
    source = group.add_mutually_exclusive_group()
    _option(source, "--eval-data", str, "held-out data, in any form that DATA can take", "DATA")
    _option(source, "--eval-fraction", values.fraction, "share of DATA to hold out", "F")
    _option(group, "--eval-every", values.positive_int, "steps between evaluations, besides at start and end", "S")
    _option(group, "--tensorboard", bool, "log to DIR/tensorboard too")


def _saving(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("saving")
    period = group.add_mutually_exclusive_group()
    _option(period, "--save-minutes", values.positive, "minutes between checkpoints", "M")
    _option(period, "--save-every", values.positive_int, "steps between checkpoints, instead", "S")
    _option(group, "--keep", values.count, "checkpoints to keep; 0 saves none", "N")
    _option(group, "--export-dtype", _DTYPES, "of DIR/model (default: fp32 if training is, else as MODEL)")


def _engine(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("memory and speed (these may change when a run is resumed)")
    split = "what is split: full, grads, optimizer or none (ZeRO-3, 2, 1, or as DDP); or Megatron's name for it"
    _option(group, "--strategy", values.strategy, split, "NAME")
    _option(group, "--replicas", values.positive_int, "copies of the model, each split over its share of ranks", "N")
    _option(group, "--precision", ("auto", *_DTYPES), "to compute in; auto is bf16 on GPUs, fp32 on the CPU")
    _option(group, "--reduce-dtype", _DTYPES, "to sum gradients in")
    _option(group, "--grad-dtype", _DTYPES[:2], "to keep the summed gradients in")
    _option(group, "--residual", bool, "keep each fp32 master as its bf16 weight and 16 more bits; implies bf16")
    host = group.add_mutually_exclusive_group()
    _option(host, "--offload", bool, "keep weights, gradients and optimizer state on the host")
    _option(host, "--offload-state", values.share, "share of the optimizer's state to keep and update there", "X")
    _option(group, "--micro-batch-tokens", values.positive_int, "most tokens that a rank runs at once", "T")
    _option(group, "--micro-batch-size", values.positive_int, "most sequences that a rank runs at once", "B")
    _option(group, "--no-packing", bool, "pad sequences of like length, in place of putting them end to end")
    _option(group, "--recompute", bool, "recompute activations in backward, to save memory")
    _option(group, "--compile", bool, "run the model's blocks under torch.compile")
    _option(group, "--bucket-mib", values.non_negative, "let small blocks share a collective, up to this size", "MIB")
    _option(group, "--no-prefetch", bool, "do not gather weights ahead of their use")
    _option(group, "--no-overlap", bool, "do not overlap gradient reduces with backward")
    _option(group, "--lockstep", bool, "promise that every input runs the same modules, which saves some messages")
    _option(group, "--timeout", values.positive, "longest wait for another rank", "SECONDS")


def _train(args: argparse.Namespace) -> int:
    settings = Settings(**{field.name: getattr(args, field.name) for field in fields(Settings)})
    _refuse_idle_options(settings)
    optional = ["peft"] * bool(settings.lora_rank) + ["tensorboard"] * settings.tensorboard
    require_extra("train", "transformers", "datasets", "matplotlib", "tqdm", *optional)

    from shardwise.train.start import train

    return train(settings, args.nproc)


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
    for name in ("lora_alpha", "lora_dropout", "lora_targets"):
        if not settings.lora_rank and getattr(settings, name) != getattr(Settings, name):
            raise ShardwiseError(f"--{name.replace('_', '-')} needs --lora-rank.")
