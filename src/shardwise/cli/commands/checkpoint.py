"""`shardwise checkpoint`: inspect, verify or convert a checkpoint, in one process."""

import argparse
import reprlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from shardwise.cli import values
from shardwise.errors import ShardwiseError
from shardwise.terminal import counted

if TYPE_CHECKING:
    from shardwise.checkpoint.offline import OpenCheckpoint


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "checkpoint",
        help="inspect, verify or convert a checkpoint",
        description="Work on a native, DCP, Megatron-Core or DeepSpeed checkpoint, or on Hugging Face weights.",
    )
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add_action(name: str, summary: str, handler: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        action.add_argument(
            "path", type=values.location, metavar="CHECKPOINT", help="its folder or URL; the format is detected"
        )
        action.add_argument(
            "--config",
            type=values.location,
            metavar="PATH",
            help="the model's config.json or its folder, if the checkpoint lacks it",
        )
        action.set_defaults(handler=handler)
        return action

    inspect = add_action("inspect", "say what a checkpoint holds, without reading its tensors", _inspect)
    inspect.add_argument("--tensors", action="store_true", help="list every tensor")
    add_action("verify", "read all of a checkpoint and check it; the exit status is 1 if it is damaged", _verify)
    convert = add_action("convert", "write a checkpoint in another format", _convert)
    convert.add_argument(
        "out", type=values.location, metavar="OUT", help="the folder or URL to write, or with --to lightning the file"
    )
    convert.add_argument(
        "--to",
        "--format",
        choices=["native", "dcp", "megatron", "hf", "lightning"],
        help="hf is a Hugging Face folder, which holds the first model's weights only; lightning is one file that "
        "load_from_checkpoint opens, and the default if OUT ends in .ckpt",
    )
    convert.add_argument("--weights-only", action="store_true", help="keep the first model and leave out the rest")
    convert.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="with --to hf (default: the model's own dtypes)"
    )
    convert.add_argument("--max-file-gb", type=values.positive, metavar="GB", help="with --to hf (default: 5)")


@contextmanager
def _opened(args: argparse.Namespace) -> Iterator["OpenCheckpoint"]:
    from shardwise.checkpoint.offline import open_checkpoint
    from shardwise.weights.files import read_json

    config = args.config and read_json(args.config / "config.json" if args.config.is_dir() else args.config)
    with open_checkpoint(args.path, config) as stored:
        metadata = stored.reader.metadata
        # The checkpoint's own comes first, as training may have added stop tokens to it.
        if args.config and metadata.generation_config is None and (args.config / "generation_config.json").is_file():
            metadata.generation_config = read_json(args.config / "generation_config.json")
        yield stored


def _inspect(args: argparse.Namespace) -> int:
    from shardwise.checkpoint.offline import plain_of

    with _opened(args) as stored:
        metadata, plain = stored.reader.metadata, plain_of(stored)
    rows = [("format", stored.format)]
    if plain.per_rank and stored.format != "hf":
        rows.append(("saved by", counted(len(plain.per_rank), "rank")))
    if metadata.config and "model_type" in metadata.config:
        rows.append(("model type", str(metadata.config["model_type"])))
    for section in dict.fromkeys([*(key.section for key in metadata.specs), *plain.optimizers]):
        specs = {key: spec for key, spec in metadata.specs.items() if key.section == section}
        facts = [counted(len(specs), "tensor"), counted(sum(spec.numel for spec in specs.values()), "element")]
        facts.append(_size(sum(spec.numel * spec.dtype.itemsize for spec in specs.values())))
        facts += [_name(dtype) for dtype, _ in Counter(spec.dtype for spec in specs.values()).most_common()]
        if section in plain.optimizers:
            facts.append(counted(len(plain.optimizers[section].groups), "group"))
            facts += dict.fromkeys(key.state_key for key in specs)
        rows.append((section, ", ".join(facts)))
    if plain.trainable_only:
        rows.append(("frozen weights", "left out"))
    if plain.objects:
        rows.append(("state", ", ".join(plain.objects)))
    if plain.extra is not None:
        brief = reprlib.Repr()
        brief.maxdict, brief.maxstring = 12, 60
        rows.append(("extra", brief.repr(plain.extra)))
    _print_table(rows)
    if args.tensors:
        print()
        _print_table(
            [
                (str(key), f"{_name(spec.dtype)} {list(spec.shape)}" + "".join(f" = {name}" for name in spec.aliases))
                for key, spec in metadata.specs.items()
            ]
        )
    return 0


def _verify(args: argparse.Namespace) -> int:
    from shardwise.checkpoint.offline import verify

    with _opened(args) as stored, _progress_bar("verifying") as progress:
        verify(stored, progress)
    specs = stored.reader.metadata.specs.values()
    amount = f"{counted(len(specs), 'tensor')}, {_size(sum(spec.numel * spec.dtype.itemsize for spec in specs))}"
    if stored.format == "native":
        print(f"{args.path} is whole: {amount}, and every checksum matches.")
    else:
        print(f"{args.path} is readable: {amount}. Only what the {stored.format} format can show has been checked.")
    return 0


def _convert(args: argparse.Namespace) -> int:
    if args.to is None and args.out.suffix != ".ckpt":
        raise ShardwiseError("Say which format to write, with --to native, dcp, megatron, hf or lightning.")
    args.to = args.to or "lightning"
    if args.to != "hf" and (args.dtype or args.max_file_gb):
        raise ShardwiseError("--dtype and --max-file-gb go only with --to hf. A checkpoint keeps its dtypes.")

    import torch

    from shardwise.checkpoint.offline import convert

    options: dict[str, Any] = {"weights_only": args.weights_only, "dtype": args.dtype and getattr(torch, args.dtype)}
    if args.max_file_gb:
        options["max_file_bytes"] = max(1, round(args.max_file_gb * 1e9))
    with _opened(args) as stored, _progress_bar("converting") as progress:
        convert(stored, args.out, args.to, progress, **options)
    print(f"Converted {args.path} ({stored.format}) to {args.out} ({args.to}).")
    if args.to == "hf" and not (args.out / "config.json").exists():
        print("The checkpoint has no config.json, which from_pretrained needs. Copy it there, or pass --config.")
    return 0


@contextmanager
def _progress_bar(doing: str) -> Iterator[Callable[[int, int], None]]:
    """On a terminal only. tqdm is no core dependency; without it there is a percentage."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
    elif find_spec("tqdm") is None:
        try:
            yield lambda done, total: print(f"\r{doing}: {done / max(total, 1):.0%}", end="", file=sys.stderr)
        finally:
            print(file=sys.stderr)
    else:
        from tqdm import tqdm

        with tqdm(desc=doing, unit="B", unit_scale=True) as bar:

            def advance(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            yield advance


def _print_table(rows: list[tuple[str, str]]) -> None:
    width = max((len(label) for label, _ in rows), default=0)
    for label, text in rows:
        # Names come from the checkpoint, so they must not reach the terminal as control characters.
        print("".join(char if char.isprintable() else "?" for char in f"{label:<{width}}  {text}"))


def _size(count: int) -> str:
    scale, unit = next((s, u) for s, u in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (0, "")) if count >= s)
    return f"{count / scale:.1f} {unit}" if scale else counted(count, "byte")


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
