"""Measure Shardwise beside FSDP2, DeepSpeed and DCP, and print Markdown tables.

Exits with 1 if a contender fails or a result is wrong. A missed speed or memory limit is shown, but is no failure.
"""

import argparse
import json
import os
import platform
import sys
from dataclasses import asdict, fields
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.catalogue import BENCHMARKS, BY_NAME_ONLY, lacking
from benchmarks.contenders import CONTENDERS
from benchmarks.processes import BenchmarkError
from benchmarks.settings import TINY, Settings


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("benchmark", nargs="?", choices=["all", *BENCHMARKS, *BY_NAME_ONLY], default="all", help="what to measure")
    add("--model", help=f"a causal LM's hub name or folder, or '{TINY}' for a small random one")
    add("--random-weights", action="store_true", help="read only the model's config")
    add("--device", choices=["cpu", "cuda"], help="where the ranks compute")
    add("--ranks", type=count, help="processes, each with one thread (and one GPU)")
    add("--contenders", nargs="+", choices=CONTENDERS, help="who takes part")
    add("--tokens", type=count, nargs="+", help="tokens per rank and step")
    add("--warmup", type=count, help="untimed steps or checkpoints at the start")
    add("--steps", type=count, help="timed steps or checkpoints per round")
    add("--rounds", type=count, help="how often each contender is started")
    add("--pairs", type=count, help="alternating steps with and without lockstep")
    add("--depths", type=count, nargs="+", help="layers, for the memory benchmark and for counting Muon's collectives")
    add("--layers", type=count, help="layers, for the optimizers and context benchmarks")
    add("--folder", help="where checkpoints go, if not to the temporary folder")
    add("--json", type=Path, help="also write the tables and every sample to this file")
    gpus = torch.cuda.device_count()
    parser.set_defaults(**asdict(Settings(device="cuda" if gpus else "cpu")))
    parser.set_defaults(ranks=None)
    args = parser.parse_args(argv)
    args.ranks = args.ranks or (1 if args.device == "cuda" and gpus == 1 else Settings.ranks)
    if args.device == "cuda" and args.ranks > gpus:
        parser.error(f"{args.ranks} ranks need as many GPUs, and there are {gpus}. Lower --ranks or pass --device cpu.")
    if min(args.tokens) < 2:
        parser.error("--tokens must be at least 2: the first token has no loss.")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    settings = Settings(**{field.name: getattr(args, field.name) for field in fields(Settings)})
    hardware = torch.cuda.get_device_name() if settings.device == "cuda" else f"{os.cpu_count()} CPU cores"
    machine = f"{hardware}, {platform.machine()}, torch {torch.__version__}"
    print(f"{settings.model}, fp32, {settings.ranks} ranks of one thread; {machine}\n", flush=True)

    tables, failures = [], []
    for name in BENCHMARKS if args.benchmark == "all" else [args.benchmark]:
        if reason := lacking((BENCHMARKS | BY_NAME_ONLY)[name].needs):
            print(f"Skipped {name}: it {reason}\n", flush=True)
            continue
        try:
            for table in import_module(f"benchmarks.{name}").run(settings):
                print(table.markdown(), flush=True)
                tables.append(asdict(table))
                failures += table.failures
        except BenchmarkError as error:
            failures.append(f"{name}: {error}")
    if args.json:
        report = {"machine": machine, "settings": asdict(settings), "tables": tables, "failures": failures}
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    for failure in failures:
        print(f"FAILED {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
