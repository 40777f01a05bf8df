"""The held-out loss that `shardwise train` reaches with 8-bit moments, beside AdamW's. Nothing is timed.

Both runs fine-tune all weights in fp32, from the same files and on the same batches. The text is the paragraphs of this
repository's docs, which the model has not seen, so the figures move a little when those are edited. A model with random
weights gets made-up conversations.
"""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.conversations import save_tokenizer, use_own_cache, write_conversations
from benchmarks.processes import run_ranks
from benchmarks.settings import TINY, Settings, build_model
from benchmarks.table import Table
from shardwise.train.folder import LogFiles
from shardwise.train.job import Job
from shardwise.train.settings import Settings as Run
from shardwise.train.start import run_rank

_DOCS = Path(__file__).parents[1] / "docs"
_STEPS, _BATCH_SIZE, _HELD_OUT_ROWS, _MADE_UP_ROWS = 30, 4, 32, 200
_LIMIT = 0.02


def run(settings: Settings) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        model, data = settings.model, Path(folder, "rows.jsonl")
        if settings.model == TINY or settings.random_weights:
            build_model(settings).save_pretrained(model := f"{folder}/model")
            save_tokenizer(Path(model))
            write_conversations(data, _MADE_UP_ROWS)
        else:
            _write_paragraphs(data)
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
        runs = [replace(common, optimizer=name, out=f"{folder}/{name}") for name in ("adamw", "adamw-8bit")]
        for each in runs:
            run_ranks(f"Held-out loss: {each.optimizer}", _train, settings, each)
        yield _tabulate(runs)


def _write_paragraphs(path: Path) -> None:
    """Without headings, tables and code."""
    parts = (part for page in sorted(_DOCS.glob("*.md")) for part in page.read_text().split("\n\n"))
    prose = (" ".join(part.split()) for part in parts if part[:1].isupper() and "```" not in part)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in prose if len(text) >= 100))


def _train(settings: Settings, device: torch.device, ours: Run) -> None:
    use_own_cache(ours)
    run_rank(Job.prepare(ours, quiet=True))


def _column(path: Path, name: str) -> list[float]:
    return [json.loads(row)[name] for row in path.read_text().splitlines()]


def _tabulate(runs: list[Run]) -> Table:
    table = Table("Held-out loss with 8-bit moments", ["`--optimizer`", "Before", "After", "Against AdamW's"])
    table.samples = {each.optimizer: _column(LogFiles(Path(each.out)).evaluations, "loss") for each in runs}
    for name, (before, after) in table.samples.items():
        gap = after / table.samples["adamw"][-1] - 1
        table.rows.append([f"`{name}`", f"{before:.4f}", f"{after:.4f}", f"{gap:+.2%}" * (name != "adamw")])
        if not (after < before and abs(gap) <= _LIMIT):
            table.failures.append(f"{name} took the held-out loss from {before:.4f} to {after:.4f}, {gap:+.2%} off.")
    tokens = sum(_column(LogFiles(Path(runs[0].out)).metrics, "tokens"))
    table.notes.append(
        f"{_STEPS} steps on {tokens:,} tokens in all, with {_HELD_OUT_ROWS} rows held out. The limit is {_LIMIT:.0%}."
    )
    return table
