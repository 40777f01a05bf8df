"""Measure Shardwise beside FSDP2, DeepSpeed and DCP, and print Markdown tables.

On a CPU, a benchmark's defaults are the settings of its figures in the docs. benchmarks/catalogue.py lists them.
Exits with 1 if a contender fails or a result is wrong. A missed speed or memory limit is shown, but is no failure.
"""

import argparse
import json
import os
import platform
import sys
from dataclasses import asdict, fields, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from benchmarks.catalogue import BENCHMARKS
from benchmarks.contenders import CONTENDERS
from benchmarks.processes import BenchmarkError
from benchmarks.settings import TINY, Settings
from benchmarks.table import Table


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"what to measure (default: all), of: {', '.join(BENCHMARKS)}")
    add("--model", help=f"a causal LM's hub name or folder, or '{TINY}' for a small random one")
    add("--random-weights", action="store_true", default=None, help="read only the model's config")
    add("--device", choices=["cpu", "cuda"], help="where the ranks compute (default: cuda, if there is a GPU)")
    add("--ranks", type=count, help="processes, each with one thread (and one GPU)")
    add("--contenders", nargs="+", choices=CONTENDERS, help="only these take part in step and strategies")
    add("--tokens", type=count, nargs="+", help="tokens per rank and step. All benchmarks but step take the first")
    add("--warmup", type=count, help="untimed steps or checkpoints at the start")
    add("--steps", type=count, help="timed steps or checkpoints per round")
    add("--rounds", type=count, help="how often each contender is started")
    add("--pairs", type=count, help="samples with and without, for lockstep and diagnosis")
    add("--depths", type=count, nargs="+", help="layers, for the memory benchmark and for counting Muon's collectives")
    add("--layers", type=count, help="layers, for optimizers, moments and context")
    add("--folder", help="where checkpoints go, if not to the temporary folder")
    add("--json", type=Path, help="also write the tables and every sample to this file")
    args, gpus = parser.parse_args(argv), torch.cuda.device_count()
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose from: {', '.join(BENCHMARKS)}")
    args.device = args.device or ("cuda" if gpus else "cpu")
    args.ranks = args.ranks or (1 if args.device == "cuda" and gpus == 1 else Settings.ranks)
    if args.device == "cuda" and args.ranks > gpus:
        parser.error(f"{args.ranks} ranks need as many GPUs, and there are {gpus}. Lower --ranks or pass --device cpu.")
    if args.tokens and min(args.tokens) < 2:
        parser.error("--tokens must be at least 2: the first token has no loss.")
    return args


def settings_for(name: str, args: argparse.Namespace) -> Settings:
    given = {field.name: value for field in fields(Settings) if (value := getattr(args, field.name)) is not None}
    return Settings(**BENCHMARKS[name].defaults | given)


def _has_limits(name: str, settings: Settings) -> bool:
    """The limits hold for the published workload, however often it is repeated."""
    workload = "model", "device", "ranks", "layers"
    published = replace(Settings(), **BENCHMARKS[name].defaults)
    is_same = all(getattr(settings, each) == getattr(published, each) for each in workload)
    return is_same and set(settings.tokens) <= set(published.tokens)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else f"{os.cpu_count()} CPU cores"
    machine = f"{hardware}, {platform.machine()}, torch {torch.__version__}"
    print(f"{args.ranks} ranks of one thread; {machine}\n", flush=True)

    report: dict[str, Any] = {"machine": machine, "settings": {}, "tables": {}, "failures": []}
    glance = Table("At a glance", ["", "Peer", "Share"])
    for name in args.names or BENCHMARKS:
        settings = settings_for(name, args)
        print(f"## {name}, with --model {settings.model}\n", flush=True)
        if reason := BENCHMARKS[name].why_unavailable():
            print(f"Skipped: it {reason}\n", flush=True)
            continue
        report["settings"][name], report["tables"][name] = asdict(settings), []
        try:
            for table in import_module(f"benchmarks.{name}").run(settings):
                if not _has_limits(name, settings):
                    table.misses.clear()
                print(table.markdown(), flush=True)
                report["tables"][name].append(asdict(table))
                report["failures"] += table.failures
                glance.rows += table.headlines
        except BenchmarkError as error:
            report["failures"].append(f"{name}: {error}")
    if glance.rows and len(report["tables"]) > 1:
        print(glance.markdown())
    if args.json:
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    for failure in report["failures"]:
        print(f"FAILED {failure}", file=sys.stderr)
    return 1 if report["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
