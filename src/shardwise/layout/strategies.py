"""The names of what is split. The command line reads them too, so this imports no torch."""

from typing import Literal, get_args

from shardwise.errors import ShardwiseError

Strategy = Literal["full", "grads", "optimizer", "none"]
MegatronStrategy = Literal["optim_grads_params", "optim_grads", "optim", "no_shard"]

STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
_ALIASES: dict[str, Strategy] = dict(zip(get_args(MegatronStrategy), STRATEGIES, strict=True))


def strategy_named(name: object) -> Strategy:
    """Our name for the strategy that we, or Megatron, call `name`."""
    for alias, strategy in _ALIASES.items():
        if name in (alias, strategy):
            return strategy
    raise ShardwiseError(f"strategy is one of {STRATEGIES}, or of Megatron's {tuple(_ALIASES)}, not {name!r}.")
