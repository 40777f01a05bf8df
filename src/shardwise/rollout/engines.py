"""From `Rollout`'s `engine` argument to an engine, and the record of whose weights it holds."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from shardwise.errors import ShardwiseError, install_command, require_extra
from shardwise.rollout.group import group_ranks
from shardwise.rollout.protocol import Engine
from shardwise.rollout.trainer import Trainer
from shardwise.rollout.transfer import WeightConverter
from shardwise.weights.wrappers import is_transformers_model


@dataclass
class _Contents:
    version: Hashable | None = None
    is_awake: bool = False


# By the `id` of the user's engine. A process has room for one vLLM, so a policy and its average may well share it.
_contents: WeakValueDictionary[int, _Contents] = WeakValueDictionary()


class EngineLease:
    """One model's use of an engine."""

    def __init__(self, trainer: Trainer, engine: Engine, converter: WeightConverter, *, given: object) -> None:
        self.engine, self._trainer, self._converter = engine, trainer, converter
        self._contents = _contents.setdefault(id(given), _Contents())
        self._owner = object()

    @property
    def is_awake(self) -> bool:
        return self._contents.is_awake

    @is_awake.setter
    def is_awake(self, value: bool) -> None:
        self._contents.is_awake = value

    @property
    def is_empty(self) -> bool:
        return self._contents.version is None

    def holds(self, version: Hashable) -> bool:
        return self._contents.version == (self._owner, version)

    def fill(self, version: Hashable) -> None:
        self._contents.version = (self._owner, version)

    def empty(self) -> None:
        self._contents.version = None

    def converter(self) -> WeightConverter:
        self._converter = self._converter.current(self._trainer)
        return self._converter


def choose_engine(trainer: Trainer, given: Any, tp: int | None) -> EngineLease:
    """Local: no rank waits for another."""
    engine: Engine
    if given is None:
        require_extra("train", "transformers")
        if (
            not is_transformers_model(trainer.base)
            or trainer.base.config.is_encoder_decoder
            or not trainer.base.can_generate()
        ):
            raise ShardwiseError(
                f"The embedded engine runs transformers' causal language models, and {type(trainer.base).__name__} is "
                "not one. Pass an engine that implements shardwise.rollout.Engine."
            )
        from shardwise.rollout.embedded import EmbeddedEngine

        group_ranks(trainer.host_group, tp or 1)
        converter = WeightConverter(trainer, trainer.dtype, checkpoint_names=False)
        engine = EmbeddedEngine(trainer, converter, tp or 1)
        return EngineLease(trainer, engine, converter, given=engine)

    if any(base.__name__ == "LLM" and base.__module__.startswith("vllm.") for base in type(given).__mro__):
        from shardwise.rollout.vllm_engine import VllmEngine

        engine = VllmEngine(given, trainer.host_group)
    elif isinstance(given, Engine):
        engine = given
    else:
        members = [*Engine.__annotations__, *(name for name in vars(Engine) if not name.startswith("_"))]
        raise ShardwiseError(
            f"engine is None, the URLs of vLLM servers, a vllm.LLM ({install_command('vllm')}) or a "
            "shardwise.rollout.Engine. This "
            f"{type(given).__name__} lacks {', '.join(name for name in members if not hasattr(given, name))}."
        )
    if tp not in (None, engine.tp):
        raise ShardwiseError(f"tp={tp}, but the engine was made for {engine.tp}. Leave tp out.")
    group_ranks(trainer.host_group, engine.tp)
    return EngineLease(trainer, engine, WeightConverter(trainer, engine.dtype, checkpoint_names=True), given=given)
