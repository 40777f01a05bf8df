"""Whether a command may carry on the run that its folder holds, and on what terms."""

from dataclasses import dataclass, replace
from typing import Any

from shardwise.train.folder import Recipe, Record, RunFolder
from shardwise.train.job import BaseJob
from shardwise.train.settings import Settings
from shardwise.train.upgrade import Upgrade

_SCHEDULE_OPTIONS = ("--lr", "--warmup-steps", "--schedule", "--min-lr-ratio")


@dataclass(frozen=True)
class ResumeDecision:
    recipe: Recipe
    finished: bool
    notes: list[str]


def review(folder: RunFolder, job: BaseJob) -> ResumeDecision:
    """Raise unless `job` can be run in `folder` without losing anything. Changes nothing."""
    recipe, record, saved = job.recipe(), folder.binding_record(), folder.checkpoint_steps()
    if record is None:
        return ResumeDecision(recipe, False, [])
    before = record.recipe
    if not job.pretrained.is_model_of(record):
        raise folder.refusal(f"holds a run of another model ({before.model}, as it was then)")
    if changes := _changes(job.unrecorded | before.fixed, recipe.fixed):
        raise folder.refusal(f"holds a run with other settings ({changes})")
    reached = max([*saved, record.last_step if record.finished else 0])
    upgrade = Upgrade(job, record, recipe, reached)
    if before.data_fingerprint != recipe.data_fingerprint and not upgrade.changes_tokens:
        raise folder.refusal(
            f"holds a run on other data ({before.data}, as it was then), or with another --seq-len, chat template or "
            "held-out part"
        )
    recipe = replace(recipe, steps=upgrade.steps)
    if reached > recipe.steps:
        raise folder.refusal(f"holds a run that is already at step {reached}, past the {recipe.steps} asked for")
    adjustable = job.unrecorded | before.adjustable
    changes = _changes(adjustable, recipe.adjustable)
    if reached == recipe.steps and changes:
        raise folder.refusal(f"holds a run that took all its steps with other settings ({changes})")
    if record.finished and before.steps == recipe.steps and not changes:
        return ResumeDecision(
            recipe, True, [f"This run is already finished, at step {reached}. Its model is in {folder.model}"]
        )
    if record.finished and not saved:
        raise folder.refusal("holds a finished run with no checkpoint to carry on from")

    notes = upgrade.notes()
    if changes := _changes({"steps": before.steps, **adjustable}, {"steps": recipe.steps, **recipe.adjustable}):
        notes.append(f"Settings have changed since this run last went: {changes}.")
    if job.settings.keeps_best and any(adjustable.get(name) != recipe.adjustable[name] for name in job.evaluated_with):
        notes.append("--keep-best and --patience still compare with the evaluations from before that change.")
    ceiling = _lr_ceiling(job.settings, record, recipe, reached)
    if ceiling is not None and recipe.steps > before.steps:
        notes.append(
            f"The learning rate had decayed to {ceiling:.3g}, and stays there until the longer schedule is lower. "
            "To follow that schedule from here, add --rewarm."
        )
    return ResumeDecision(replace(recipe, lr_ceiling=ceiling), False, notes)


def _lr_ceiling(settings: Settings, record: Record, recipe: Recipe, reached: int) -> float | None:
    """A longer schedule is higher at the same step. Whoever changes the schedule's options asks for its rates."""
    before = record.recipe
    if settings.rewarm or any(before.adjustable.get(name) != recipe.adjustable[name] for name in _SCHEDULE_OPTIONS):
        return None
    if recipe.steps <= before.steps or settings.schedule == "constant" or reached <= settings.warmup_steps:
        return before.lr_ceiling
    return settings.lr_at(reached, before.steps, before.lr_ceiling)


def _changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    return "; ".join(
        f"{key} was {before.get(key)}, now {value}" for key, value in now.items() if before.get(key) != value
    )
