"""AdamW with 8-bit moments beside fp32 ones: the size of the state, the optimizer's step, and the loss that it reaches.

The step is timed alone, on a random model with fixed gradients, as the median of the slowest rank's times.

For the loss, `shardwise train` fine-tunes all weights in fp32 with each, from the same files and on the same batches.
The text is the paragraphs of this repository's docs, which the model has not seen, so the figures move a little when
those are edited. A model with random weights gets made-up conversations.
"""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

import shardwise as sw
from benchmarks.conversations import column, model_folder, use_own_cache, write_conversations
from benchmarks.meters import Stopwatch, slowest
from benchmarks.optimizers import OPTIONS, give_gradients, random_model
from benchmarks.processes import run_ranks
from benchmarks.settings import Settings
from benchmarks.table import Table, seconds
from shardwise.engine import own_part
from shardwise.train.folder import LogFiles
from shardwise.train.job import Job
from shardwise.train.settings import Settings as Run
from shardwise.train.start import run_rank

_DOCS = Path(__file__).parents[1] / "docs"
_STEPS, _BATCH_SIZE, _HELD_OUT_ROWS, _MADE_UP_ROWS = 30, 4, 32, 200
_LOSS_TOLERANCE, _STATE_LIMIT = 0.02, 2.1 / 8
_KINDS = {32: ("fp32 moments", "adamw"), 8: ("`moment_bits=8`", "adamw-8bit")}
"""By bits: the row's label, and `--optimizer`."""


def run(settings: Settings) -> Iterator[Table]:
    by_rank, (losses, tokens) = run_ranks("AdamW's moments", _measure_moments, settings), _fine_tune(settings)
    table = Table("8-bit moments", ["`sw.AdamW`", "State, in bytes a parameter", "Its step", "Held-out loss"])
    table.samples = {"steps": by_rank, "losses": losses}
    sizes = {bits: sum(each[bits]["bytes"] for each in by_rank) for bits in _KINDS}
    for bits, (label, _) in _KINDS.items():
        time, (before, after) = median(slowest([each[bits]["seconds"] for each in by_rank])), losses[bits]
        table.rows.append([label, f"{sizes[bits]:.3f}", seconds(time), f"{after:.4f}"])
        gap = after / losses[32][-1] - 1
        if not (after < before and abs(gap) <= _LOSS_TOLERANCE):
            table.failures.append(f"With {label}, the loss went from {before:.4f} to {after:.4f}, {gap:+.2%} off.")
    table.limit("The 8-bit state", sizes[8], sizes[32], _STATE_LIMIT)
    table.notes.append(
        f"The loss is on {_HELD_OUT_ROWS} held-out rows, after {_STEPS} steps on {tokens:,} tokens in all. "
        f"It starts at {losses[32][0]:.4f}."
    )
    yield table


def _measure_moments(settings: Settings, device: torch.device) -> dict[int, dict[str, Any]]:
    """The two take turns on one model. Bytes are of every storage that this rank's state views."""
    model, watch = sw.shard(random_model(settings, settings.layers), device=device), Stopwatch(device)
    give_gradients(model)
    optimizers = {bits: sw.AdamW(model.parameters(), moment_bits=bits, **OPTIONS) for bits in _KINDS}
    for _ in range(settings.warmup + settings.steps):
        for bits, optimizer in optimizers.items():
            with watch.time(str(bits)):
                optimizer.step()
    results = {}
    for bits, optimizer in optimizers.items():
        storages = {own_part(each).untyped_storage() for state in optimizer.state.values() for each in state.values()}
        size = sum(storage.nbytes() for storage in storages) / model.num_parameters()
        results[bits] = {"bytes": size, "seconds": watch.seconds[str(bits)][settings.warmup :]}
    return results


def _fine_tune(settings: Settings) -> tuple[dict[int, list[float]], float]:
    """The held-out loss before and after, by bits, and the tokens that a run trains on."""
    with tempfile.TemporaryDirectory() as folder:
        model, data = model_folder(settings, Path(folder, "model")), Path(folder, "rows.jsonl")
        if model == settings.model:
            _write_paragraphs(data)
        else:
            write_conversations(data, _MADE_UP_ROWS)
        common = Run(
            model=model,
            data=str(data),
            out="",
            steps=_STEPS,
            batch_size=_BATCH_SIZE,
            eval_fraction=_HELD_OUT_ROWS / len(data.read_text().splitlines()),
            lr=2e-4,
            warmup_steps=3,
            schedule="linear",
            precision="fp32",
            keep=0,
        )
        losses = {}
        for bits, (_, name) in _KINDS.items():
            out = Path(folder, name)
            run_ranks(f"Held-out loss: {name}", _train, settings, replace(common, optimizer=name, out=str(out)))
            losses[bits] = column(LogFiles(out).evaluations, "loss")
        return losses, sum(column(LogFiles(out).metrics, "tokens"))


def _write_paragraphs(path: Path) -> None:
    """Without headings, tables and code."""
    parts = (part for page in sorted(_DOCS.glob("*.md")) for part in page.read_text().split("\n\n"))
    prose = (" ".join(part.split()) for part in parts if part[:1].isupper() and "```" not in part)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in prose if len(text) >= 100))


def _train(settings: Settings, device: torch.device, ours: Run) -> None:
    use_own_cache(ours)
    run_rank(Job.prepare(ours, quiet=True))
