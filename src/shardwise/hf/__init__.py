"""Shardwise under transformers' Trainer and its subclasses. docs/huggingface.md is the guide."""

from typing import Any, TypeVar

from shardwise.errors import require_extra

__all__ = ["enable"]

TrainerT = TypeVar("TrainerT")


def enable(trainer: TrainerT, **options: Any) -> TrainerT:
    """Shard a Trainer's model, and its reference model if it has one, in place. Returns the trainer.

    Every rank calls this, after making the trainer and before using it. `options` are those of `shardwise.shard`, for
    the models that are not sharded yet. Saving and loading are then collective: call `save_model` on every rank.
    """
    require_extra("train", "transformers", "accelerate")

    from shardwise.hf.takeover import take_over

    take_over(trainer, options)
    return trainer
