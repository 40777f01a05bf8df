"""The options that `train` and `grpo` share, and the settings that they stand for. `run` takes some of them too."""

import argparse
import math
from dataclasses import MISSING, fields
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

from shardwise.cli import values
from shardwise.errors import ShardwiseError, require_extra
from shardwise.train.data_source import DataSource, sources_of
from shardwise.train.locations import checked
from shardwise.train.settings import OPTIMIZERS, QUANTIZATIONS, Settings

AnySettings = TypeVar("AnySettings", bound=Settings)

DTYPE_NAMES = ("fp32", "bf16", "fp16")
# At most one of each may be given. A flag sets aside the other in a config file.
_RIVALS = (
    ("batch_size", "batch_tokens"),
    ("eval_data", "eval_fraction"),
    ("save_minutes", "save_every"),
    ("offload", "offload_state"),
    ("recompute", "recompute_units"),
)


def option(
    group: Any, flag: str, kind: Any, text: str, metavar: str | None = None, *, defaults: type = Settings
) -> None:
    """Add the option for a field of `defaults`. `kind` is a type from `values`, a tuple of choices, or `bool`."""
    name = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
    default = getattr(defaults, name)
    add = partial(group.add_argument, dest=name, default=argparse.SUPPRESS)
    if kind is bool:
        add(flag, action="store_false" if default else "store_true", help=text)
        opposite = f"--{flag[5:]}" if default else f"--no-{flag[2:]}"  # To override a config file.
        add(opposite, action="store_true" if default else "store_false", help=argparse.SUPPRESS)
        return
    how = {"choices": kind} if isinstance(kind, tuple) else {"type": kind, "metavar": metavar}
    add(flag, help=text if default is None else f"{text} (default: {default})", **how)


def add_inputs(parser: argparse.ArgumentParser, data: str) -> None:
    parser.set_defaults(parser=parser)
    add = partial(parser.add_argument, default=argparse.SUPPRESS)
    # A config file may give these instead.
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder or its URL").required = False
    add("data", nargs="+", metavar=data, help="files or folders, their URLs, or data sets on the hub").required = False
    add(
        "--out",
        metavar="DIR",
        help="where the model, metrics and checkpoints go: a folder, or an s3://, gs:// or az:// URL",
    )
    add(
        "--config",
        metavar="FILE",
        help="YAML with these flags' names as keys, and `model` and `data`; flags override it",
    )
    add("--nproc", type=values.positive_int, metavar="N", help="ranks (default: one per GPU, or 1)")
    add("--preview", action="store_true", help="print a few rows as the model will see them, and train nothing")
    option(parser, "--revision", str, "a branch, tag or commit of MODEL on the hub (default: main)", "REV")
    named = "a .jinja file, a model to take it from, chatml or plain (default: MODEL's)"
    option(parser, "--chat-template", str, named, "NAME|FILE")
    option(
        parser, "--template-date", values.day, "for a template that writes one (default: the run's first day)", "DAY"
    )


def add_batches(parser: argparse.ArgumentParser, items: str, seq_len_help: str) -> Any:
    group = parser.add_argument_group("length and batches")
    option(group, "--steps", values.positive_int, "steps to take, going round the data as often as needed", "S")
    option(group, "--epochs", values.positive, "passes over the data (default: 1, unless --steps is given)", "E")
    option(group, "--batch-size", values.positive_int, f"{items} in a step, over all ranks", "B")
    option(group, "--seq-len", values.positive_int, seq_len_help, "L")
    option(group, "--seed", values.seed, "for the order of the data, and all else that is random", "K")
    return group


def add_optimizer(parser: argparse.ArgumentParser, default_lr: str) -> None:
    group = parser.add_argument_group("optimizer")
    text = "AdamW; AdamW with moments of one byte; or Muon for hidden matrices and AdamW for the rest"
    option(group, "--optimizer", tuple(OPTIMIZERS), text)
    option(group, "--lr", values.non_negative, f"peak learning rate (default: {default_lr})", "X")
    option(group, "--warmup-steps", values.count, "steps over which the rate climbs to its peak", "S")
    option(group, "--schedule", ("constant", "linear", "cosine"), "how the rate decays after that")
    option(group, "--min-lr-ratio", values.fraction, "share of the peak that it decays to", "X")
    option(group, "--rewarm", bool, "let more steps raise the rate of a run that has decayed")
    option(group, "--weight-decay", values.non_negative, "on matrices, not on biases or norms", "X")
    option(group, "--max-grad-norm", values.non_negative, "clip gradients to this norm; 0 for no clipping", "X")


def add_lora(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("LoRA")
    option(group, "--lora-rank", values.count, "train adapters of this rank; 0 trains all weights", "R")
    option(group, "--lora-alpha", values.positive, "their scale (default: twice the rank)", "X")
    option(group, "--lora-targets", str, "modules to adapt, such as q_proj,v_proj", "NAMES")
    option(group, "--quantize", QUANTIZATIONS, "keep the frozen linear layers in 4 bits (QLoRA); needs --lora-rank")
    return group


def add_saving(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("saving")
    option(group, "--save-minutes", values.positive, "minutes between checkpoints", "M")
    option(group, "--save-every", values.positive_int, "steps between checkpoints, instead", "S")
    option(group, "--keep", values.count, "checkpoints to keep; 0 saves none", "N")
    option(group, "--export-dtype", DTYPE_NAMES, "of DIR/model (default: fp32 if training is, else as MODEL)")


def add_evaluation(parser: argparse.ArgumentParser, data: str, best: str) -> Any:
    group = parser.add_argument_group("evaluation and logging")
    text = f"held-out data, in any form that {data} can take; each is reported"
    group.add_argument("--eval-data", nargs="+", action="extend", default=argparse.SUPPRESS, metavar=data, help=text)
    option(group, "--eval-fraction", values.fraction, f"share of {data} to hold out, instead", "F")
    option(group, "--eval-every", values.positive_int, "steps between evaluations, besides at start and end", "S")
    option(group, "--keep-best", bool, f"keep the step with the {best}, and export that one")
    option(group, "--patience", values.positive_int, "stop after this many evaluations with no new best; keeps it", "N")
    _add_reports(group)
    return group


def add_recovery(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("losing ranks")
    option(group, "--copies", values.positive_int, "ranks that hold each shard; with 2, the run outlives a rank", "N")
    option(group, "--copies-on-host", bool, "keep the shard replicas in host memory")
    option(group, "--min-ranks", values.positive_int, "with fewer ranks than this, save and stop", "N")
    option(group, "--max-evictions", values.count, "make a rank that is steadily slow leave, at most N times", "N")
    option(group, "--respawn", bool, "start a new rank for each that dies")


def _add_reports(group: Any) -> None:
    option(group, "--tensorboard", bool, "log to DIR/tensorboard too")
    option(group, "--profile", bool, "write a Chrome trace of three of rank 0's steps to DIR/trace.json")
    text = "log to wandb, mlflow or both too"
    group.add_argument(
        "--report-to", type=values.trackers, action="extend", default=argparse.SUPPRESS, metavar="NAMES", help=text
    )


def add_engine(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("memory and speed (these may change when a run is resumed)")
    add_sharding(group, auto_precision="bf16 on GPUs, fp32 on the CPU")
    option(group, "--offload-state", values.share, "share of the optimizer's state to keep and update on the host", "X")
    option(group, "--micro-batch-tokens", values.positive_int, "most tokens that a rank runs at once", "T")
    option(group, "--micro-batch-size", values.positive_int, "most sequences that a rank runs at once", "B")
    option(group, "--no-packing", bool, "pad sequences of like length, in place of putting them end to end")
    option(group, "--compile", bool, "run the model's blocks under torch.compile")
    return group


def add_sharding(group: Any, *, auto_precision: str) -> None:
    """The options that stand for those of `shard`."""
    split = "what is split: full, grads, optimizer or none (ZeRO-3, 2, 1, or as DDP); or Megatron's name for it"
    option(group, "--strategy", values.strategy, split, "NAME")
    option(group, "--replicas", values.positive_int, "copies of the model, each split over its share of ranks", "N")
    option(group, "--context", values.positive_int, "ranks that split each sequence between them", "N")
    option(group, "--tensor", values.positive_int, "neighbouring ranks that divide each layer's weights", "N")
    option(group, "--expert", values.positive_int, "ranks over which a mixture's experts are dealt", "N")
    option(group, "--precision", ("auto", *DTYPE_NAMES), f"to compute in; auto is {auto_precision}")
    option(group, "--reduce-dtype", DTYPE_NAMES, "to sum gradients in")
    option(group, "--grad-dtype", DTYPE_NAMES[:2], "to keep the summed gradients in")
    option(group, "--residual", bool, "keep each fp32 master as its bf16 weight and 16 more bits; implies bf16")
    option(group, "--offload", bool, "keep weights, gradients and optimizer state on the host")
    option(group, "--recompute", bool, "recompute activations in backward, to save memory")
    option(group, "--recompute-units", values.count, "do that for only so many blocks, the first ones", "N")
    option(group, "--offload-inputs", bool, "keep the inputs of recomputed blocks on the host")
    option(group, "--tile-tokens", values.count, "run feed-forward layers on so many tokens at a time", "T")
    spare = "memory that may keep weights and gradients to save traffic, such as 0 or 8GB (train's default: as fits)"
    option(group, "--keep-bytes", values.size, spare, "SIZE")
    option(group, "--bucket-mib", values.non_negative, "let small blocks share a collective, up to this size", "MIB")
    option(group, "--no-prefetch", bool, "do not gather weights ahead of their use")
    option(group, "--no-overlap", bool, "do not overlap gradient reduces with backward")
    option(group, "--lockstep", bool, "promise that every input runs the same modules, which saves some messages")
    option(group, "--checksums", bool, "check weights for flipped bits before each update; with --copies, mend them")
    option(group, "--timeout", values.positive, "longest wait for another rank", "SECONDS")


def settings_from(args: argparse.Namespace, kind: type[AnySettings]) -> AnySettings:
    """Raise if they contradict each other, or need a package that is missing. Adds the config file's to `args`."""
    require_extra("train", "transformers", "datasets", "matplotlib", "tqdm", "yaml", "xopen", "chardet")
    given = vars(args)
    _refuse_rivals(args.parser, given)
    if "config" in given:
        from shardwise.cli.config import read_config

        read = read_config(args.config, args.parser)
        read = {name: value for name, value in read.items() if value not in ((), getattr(kind, name, None))}
        overridden = {name for pair in _RIVALS if given.keys() & pair for name in pair}
        given.update({name: value for name, value in read.items() if name not in overridden} | given)
        _refuse_rivals(args.parser, given)
    given.setdefault("nproc", None)
    if given.setdefault("preview", False):
        given.setdefault("out", "")
    _require(args.parser, given, [field.name for field in fields(kind) if field.default is MISSING])

    given["report_to"] = tuple(dict.fromkeys(given.get("report_to", ())))
    given.update({name: checked(given[name]) for name in given.keys() & {"model", "out", "chat_template"}})
    for name in given.keys() & {"data", "eval_data"}:
        sources = sources_of(given[name])
        given[name] = sources[0].path if sources == (DataSource(sources[0].path),) else sources
    settings = kind(**{field.name: given[field.name] for field in fields(kind) if field.name in given})
    _refuse_idle_options(settings, previews=args.preview)
    require_extra("train", *["peft"] * bool(settings.lora_rank), *["tensorboard"] * settings.tensorboard)
    require_extra("bitsandbytes", *["bitsandbytes"] * bool(settings.quantize))
    if settings.float8 and not find_spec("torchao"):
        raise ShardwiseError("--float8 needs torchao, of the torchao extra. Run: pip install torchao")
    for tracker in settings.report_to:
        require_extra(tracker, tracker, "accelerate")
    return settings


def run(args: argparse.Namespace, settings: Settings, kind: Any) -> int:
    """`kind` is the class of the job."""
    if args.preview:
        from shardwise.train.preview import preview

        print(*preview(kind.prepare(settings)), sep="\n")
        return 0

    from shardwise.train.start import train

    return train(settings, args.nproc, kind)


def _flag(name: str) -> str:
    return name.upper() if name in ("model", "data") else f"--{name.replace('_', '-')}"


def _refuse_rivals(parser: argparse.ArgumentParser, given: dict[str, Any]) -> None:
    for first, second in _RIVALS:
        if given.get(first) and given.get(second):
            parser.error(f"argument {_flag(second)}: not allowed with argument {_flag(first)}")


def _require(parser: argparse.ArgumentParser, given: dict[str, Any], names: list[str]) -> None:
    # --eval-data takes several names, and so also the positional arguments that follow it.
    for name in ("data", "model"):
        if name not in given and "config" not in given and len(given.get("eval_data", ())) > 1:
            given[name] = given["eval_data"].pop()
    if missing := [_flag(name) for name in names if name not in given]:
        parser.error(f"the following arguments are required: {', '.join(missing)}")


def _refuse_idle_options(settings: Settings, *, previews: bool) -> None:
    """An option that would do nothing means that the run would not be the one the user has in mind."""
    if not (settings.model and all(source.path for source in settings.sources) and (settings.out or previews)):
        raise ShardwiseError("MODEL, DATA and --out must not be empty.")
    for name in ("eval_every", "keep_best", "patience"):
        if getattr(settings, name) and not (settings.eval_data or settings.eval_fraction):
            raise ShardwiseError(f"{_flag(name)} needs held-out data: add --eval-data or --eval-fraction.")
    if settings.keeps_best and not settings.eval_every:
        raise ShardwiseError("--keep-best and --patience need evaluations to compare: add --eval-every.")
    if any(source.weight for source in settings.eval_sources):
        raise ShardwiseError("Held-out data is evaluated whole, so a `weight` does nothing there. Leave it out.")
    if settings.max_tokens and settings.max_tokens < (settings.batch_tokens or math.inf):
        raise ShardwiseError("--max-tokens needs --batch-tokens, with no more tokens in a step than in the whole run.")
    if settings.offload_inputs and not (settings.recompute or settings.recompute_units):
        raise ShardwiseError("--offload-inputs needs --recompute or --recompute-units.")
    if settings.rewarm and settings.schedule == "constant":
        raise ShardwiseError("--rewarm does nothing with --schedule constant.")
    if settings.save_every and not settings.keep:
        raise ShardwiseError("--save-every does nothing with --keep 0.")
    if settings.residual and settings.precision not in ("auto", "bf16"):
        raise ShardwiseError(f"--residual works only in bf16. Leave out --precision {settings.precision}.")
    if settings.grad_dtype == "bf16" and settings.precision == "fp16":
        raise ShardwiseError("The loss scaler of --precision fp16 needs fp32 gradients. Leave out --grad-dtype bf16.")
    if settings.quantize and settings.float8:
        raise ShardwiseError("--float8 cannot be used with --quantize: both replace the same layers. Leave one out.")
    if settings.offload_state and settings.optimizer == "adamw-8bit":
        raise ShardwiseError(
            "--offload-state cannot be used with --optimizer adamw-8bit. Leave out one or the other. --offload keeps "
            "8-bit moments on the host."
        )
    recovery = ["copies_on_host", "min_ranks", "max_evictions", "respawn"]
    refuse_idle(settings, recovery, unless=settings.copies > 1, needs="--copies 2")
    lora = ["lora_alpha", "lora_dropout", "lora_targets", "quantize"]
    refuse_idle(settings, lora, unless=bool(settings.lora_rank), needs="--lora-rank")


def refuse_idle(settings: Settings, names: list[str], *, unless: bool, needs: str) -> None:
    """Raise if one of these fields differs from its default, though what it `needs` is missing."""
    for name in names:
        if not unless and getattr(settings, name) != getattr(type(settings), name):
            raise ShardwiseError(f"{_flag(name)} needs {needs}.")
