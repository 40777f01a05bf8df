"""Peak memory of `export` and of the `checkpoint` commands as the model gets deeper. It should stay flat.

The model is a random Llama of fixed width, at each of `--depths`. It takes a step on the ranks and is saved with its
AdamW state. The figure for `export` is the highest of any rank's peak during the call, above what the rank held just
before. Each command then runs on that checkpoint in a fresh process on the CPU, and its figure is that process's peak
resident set above the level after the imports. Pages of a file count while they are mapped; the page cache does not.
"""

import contextlib
import io
import pkgutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import shardwise as sw
from benchmarks.contenders import Shardwise
from benchmarks.meters import PeakMemory, highest
from benchmarks.processes import BenchmarkError, run_ranks
from benchmarks.settings import TINY, Settings, batch, llama_config
from benchmarks.table import Table, mebibytes
from shardwise import cli


def run(settings: Settings) -> Iterator[Table]:
    depths, alone = sorted(settings.depths), replace(settings, ranks=1, device="cpu")
    figures: dict[str, list[float | None]] = defaultdict(list)
    for depth in depths:
        with tempfile.TemporaryDirectory(dir=settings.folder) as name:
            folder = Path(name)
            peaks = run_ranks(f"export of {depth} layers", _save_and_export, settings, depth, folder)
            figures["Size of the checkpoint"].append(_size(folder / "saved"))
            figures["`export`"].append(highest(peaks))
            for label, arguments in _commands(folder).items():
                figures[f"`checkpoint {label}`"] += run_ranks(f"{label} of {depth} layers", _command, alone, arguments)

    table = Table("Peak memory by depth", ["", *(f"{depth} layers" for depth in depths)], samples=dict(figures))
    table.rows = [[label, *map(mebibytes, values)] for label, values in figures.items()]
    yield table


def _commands(folder: Path) -> dict[str, list[str]]:
    saved = str(folder / "saved")
    converts = {f"convert --to {to}": ["convert", saved, str(folder / to), "--to", to] for to in ("hf", "dcp")}
    return {"inspect": ["inspect", saved], "verify": ["verify", saved], **converts}


def _size(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir()) / 2**20


def _import_checkpoint_modules() -> None:
    """They load on first use, which is not what is being measured."""
    package = import_module("shardwise.checkpoint")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        with contextlib.suppress(ModuleNotFoundError):  # One that needs an absent extra is not used here either.
            import_module(module.name)


def _save_and_export(settings: Settings, device: torch.device, depth: int, folder: Path) -> float | None:
    config = llama_config(32 if settings.model == TINY else 512, depth)
    trainer = Shardwise(AutoModelForCausalLM.from_config(config), device)
    trainer.step(batch(8, 0, dist.get_rank(), device))
    sw.save(folder / "saved", trainer.model, trainer.optimizer)
    _import_checkpoint_modules()
    memory = PeakMemory(device)
    sw.export(folder / "exported", trainer.model)
    return memory.peak()


def _command(settings: Settings, device: torch.device, arguments: list[str]) -> float | None:
    _import_checkpoint_modules()
    memory = PeakMemory(device)
    with contextlib.redirect_stdout(io.StringIO()):
        if cli.main(["checkpoint", *arguments]):
            raise BenchmarkError(f"shardwise checkpoint {' '.join(arguments)} failed.")
    return memory.peak()
