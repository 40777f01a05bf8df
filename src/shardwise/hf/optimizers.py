"""Which of the Trainer's `optim` choices work on a sharded model."""

from collections.abc import Iterator
from typing import Any

_ELEMENTWISE = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
_PER_TENSOR = (
    *("adafactor", "adamw_torch_4bit", "adamw_torch_8bit", "adamw_bnb_8bit", "adamw_8bit", "ademamix", "ademamix_8bit"),
    *("lion_8bit", "lion_32bit", "rmsprop_bnb", "rmsprop_bnb_8bit", "rmsprop_bnb_32bit"),
    *(f"paged_{name}_{bits}bit" for name in ("adamw", "ademamix", "lion") for bits in (8, 32)),
)


def optimizer_problems(trainer: Any) -> Iterator[str]:
    optim = getattr(trainer.args.optim, "value", trainer.args.optim)
    is_users_own = trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None
    if not is_users_own and optim not in (*_ELEMENTWISE, *_PER_TENSOR):
        yield (
            f"optim={optim!r} is not known to work on a sharded model. Choose one of "
            f"{', '.join((*_ELEMENTWISE, *_PER_TENSOR))}. If its update of each tensor depends on that tensor alone, "
            "make it yourself, and give the Trainer `optimizers=(shardwise.per_tensor(optimizer), None)`."
        )
