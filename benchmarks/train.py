"""`shardwise train` beside transformers' Trainer, end to end, on conversations of mixed lengths.

All contenders start from the same files and take the same tokens, labels, global batch and optimizer, in fp32 with
clipping. The Trainer runs under DDP with fused AdamW, and is given its samples already tokenized. It is measured three
ways: padded to each microbatch's longest, without padding (`DataCollatorWithFlattening`), and with the timed samples
sorted by length, much as `group_by_length` does. Sorting changes the batches, so that curve is not compared.

A useful token is one that is not padding. The time to the first step runs from after the imports, and for Shardwise
includes reading and tokenizing the data.
"""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import Trainer, TrainingArguments

from benchmarks.conversations import column, model_folder, use_own_cache, write_conversations
from benchmarks.meters import PeakMemory, highest
from benchmarks.processes import run_ranks
from benchmarks.settings import Settings
from benchmarks.step import check_losses
from benchmarks.table import Table, mebibytes, ratio, seconds
from shardwise.train.job import Job
from shardwise.train.settings import Settings as Run
from shardwise.train.start import run_rank
from shardwise.train.train_state import TrainState

_OURS = "`shardwise train`"
_PADDED, _FLATTENED, _SORTED = "Trainer, padded", "Trainer, without padding", "Trainer, sorted by length"
_TARGET = 1.4
_SAMPLES_PER_RANK = {"cpu": 4, "cuda": 32}


@dataclass
class Measured:
    ends: list[float]  # Of each step, in seconds from the start.
    peak: float | None
    losses: list[float]


def run(settings: Settings) -> Iterator[Table]:
    batch_size, steps = _SAMPLES_PER_RANK[settings.device] * settings.ranks, 1 + settings.steps
    with tempfile.TemporaryDirectory() as folder:
        data = write_conversations(Path(folder, "chat.jsonl"), batch_size * steps)
        model = model_folder(settings, Path(folder, "model"))
        ours = Run(model=model, data=str(data), out=f"{folder}/out", batch_size=batch_size, precision="fp32", keep=0)
        measured = {_OURS: run_ranks(f"Fine-tuning: {_OURS}", _shardwise, settings, ours)}
        batches = run_ranks("Fine-tuning: the batches", _list_batches, settings, ours)[0]
        for label in (_PADDED, _FLATTENED, _SORTED):
            measured[label] = run_ranks(f"Fine-tuning: {label}", _trainer, settings, ours, batches, label)
    yield _tabulate(settings, measured, batches)


def _tabulate(settings: Settings, measured: dict[str, list[Measured]], batches: list[list[dict]]) -> Table:
    timed = [sample for batch in batches[1:] for sample in batch]
    lengths = [len(sample["input_ids"]) for sample in timed]
    labelled = sum(label != -100 for sample in timed for label in sample["labels"])
    table = Table(
        f"Fine-tuning on chat data, {len(batches[0])} sequences a step",
        ["", "Useful tokens a second", "Shardwise's speed-up", "Peak memory", "First step"],
    )
    speeds = {}
    for label, ranks in measured.items():
        table.samples[label] = ends = [max(step) for step in zip(*(rank.ends for rank in ranks), strict=True)]
        speeds[label] = sum(lengths) / (ends[-1] - ends[0])
        against = "" if label == _OURS else ratio(speeds[_OURS], speeds[label])
        peak = highest([rank.peak for rank in ranks])
        table.rows.append([label, f"{speeds[label]:,.0f}", against, mebibytes(peak), seconds(ends[0])])
    best = max(_PADDED, _FLATTENED, _SORTED, key=speeds.__getitem__)
    table.limit(f"The time per token against {best}", speeds[best], speeds[_OURS], 1 / _TARGET)
    table.headline("Fine-tuning, time per token", "fine-tuning", best, speeds[best], speeds[_OURS])
    table.notes.append(
        f"Timed over {len(batches) - 1} steps after the first: {len(timed)} sequences of {min(lengths)} to "
        f"{max(lengths)} tokens, {sum(lengths):,} in all, of which {labelled / sum(lengths):.0%} have a loss."
    )
    check_losses(table, [(label, ranks[0].losses) for label, ranks in measured.items() if label != _SORTED])
    return table


def _list_batches(settings: Settings, device: torch.device, ours: Run) -> list[list[dict]]:
    """The samples of each of our steps, as the Trainer's collators take them."""
    use_own_cache(ours)
    job = Job.prepare(ours, quiet=True)
    steps = [map(job.corpus.train.__getitem__, job.order.batch(step + 1)) for step in range(job.total_steps)]
    return [[{"input_ids": s.input_ids.tolist(), "labels": s.labels.tolist()} for s in step] for step in steps]


class _Meter(transformers.TrainerCallback):
    """Memory is read at the end of each step, so what happens after the last one does not count.

    It waits for a GPU only after the first step and the last, so that a contender's host may run ahead in between.
    """

    def __init__(self, device: torch.device, steps: int) -> None:
        self._device, self._steps, self._memory = device, steps, PeakMemory(device)
        self._start = time.perf_counter()
        self.measured = Measured([], None, [])

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._device.type == "cuda" and len(self.measured.ends) in (0, self._steps - 1):
            torch.cuda.synchronize()
        self.measured.ends.append(time.perf_counter() - self._start)
        self.measured.peak = self._memory.peak()


def _shardwise(settings: Settings, device: torch.device, ours: Run) -> Measured:
    use_own_cache(ours)
    meter, update = _Meter(device, 1 + settings.steps), TrainState.update

    def update_and_measure(train_state: TrainState) -> None:
        update(train_state)
        meter.on_step_end()

    TrainState.update = update_and_measure
    run_rank(Job.prepare(ours, quiet=True))
    meter.measured.losses = column(Path(ours.out, "metrics.jsonl"), "loss")
    return meter.measured


def _trainer(settings: Settings, device: torch.device, ours: Run, batches: list[list[dict]], label: str) -> Measured:
    meter = _Meter(device, len(batches))
    timed = [sample for batch in batches[1:] for sample in batch]
    if label == _SORTED:
        timed.sort(key=lambda sample: -len(sample["input_ids"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(ours.model)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"
    arguments = TrainingArguments(
        output_dir=f"{ours.out}-trainer",
        use_cpu=device.type == "cpu",
        ddp_backend="gloo" if device.type == "cpu" else "nccl",
        ddp_find_unused_parameters=False,
        per_device_train_batch_size=ours.batch_size // settings.ranks,
        train_sampling_strategy="sequential",
        max_steps=len(batches),
        optim="adamw_torch_fused",
        learning_rate=ours.peak_lr,
        lr_scheduler_type="constant",
        max_grad_norm=ours.max_grad_norm,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    flattening, padding = transformers.DataCollatorWithFlattening(), transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer = Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(ours.model, dtype=torch.float32, use_cache=False),
        arguments,
        train_dataset=batches[0] + timed,
        data_collator=flattening if label == _FLATTENED else padding,
        callbacks=[meter],
    )
    trainer.train()
    meter.measured.losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    return meter.measured
