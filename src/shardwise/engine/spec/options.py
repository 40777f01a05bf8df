"""The options of one sharded model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from shardwise.engine.spec.parallel import Parallel
from shardwise.engine.spec.precision import Precision
from shardwise.errors import ShardwiseError
from shardwise.layout.strategies import Strategy


@dataclass(frozen=True, kw_only=True)
class Options:
    """See `shard`. All ranks must pass equal ones."""

    strategy: Strategy = "full"
    precision: Precision = field(default_factory=Precision)
    parallel: Parallel = field(default_factory=Parallel)
    tp_plan: Mapping[str, str] | None = None
    broadcast: bool = True
    offload: bool = False
    recompute: bool | int = False
    offload_inputs: bool = False
    tile_tokens: int = 0
    lockstep: bool = False
    prefetch: bool = True
    overlap: bool = True
    all_to_all: bool = True
    bucket_bytes: int = 0
    keep_bytes: int = 0
    checksums: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.precision, Precision):
            raise ShardwiseError(
                f"precision is 'auto' or a shardwise.Precision, such as Precision(compute=torch.bfloat16), "
                f"not {self.precision!r}."
            )
        for name in (each.name for each in fields(self) if each.type is bool):
            if not isinstance(getattr(self, name), bool):
                raise ShardwiseError(f"{name} is True or False, not {getattr(self, name)!r}.")
        for name in ("bucket_bytes", "keep_bytes"):
            if type(size := getattr(self, name)) is not int or size < 0:
                raise ShardwiseError(f"{name} is a whole number of bytes, 0 or more, not {size!r}.")
        if not isinstance(self.recompute, int) or self.recompute < 0:
            raise ShardwiseError(f"recompute is True, False or a whole number of units, not {self.recompute!r}.")
        if type(self.tile_tokens) is not int or self.tile_tokens < 0:
            raise ShardwiseError(f"tile_tokens is a whole number of tokens, 0 or more, not {self.tile_tokens!r}.")
        if self.offload_inputs and not self.recompute:
            raise ShardwiseError("offload_inputs moves the inputs of recomputed units. Pass recompute=True too.")
        self._check_division()

    def _check_division(self) -> None:
        if (plan := self.tp_plan) is not None:
            if not isinstance(plan, Mapping) or not all(type(each) is str for item in plan.items() for each in item):
                raise ShardwiseError(
                    f"tp_plan maps names to styles, such as {{'layers.*.mlp.up_proj': 'colwise'}}, and is not {plan!r}."
                )
            if self.parallel.tensor == 1:
                raise ShardwiseError("tp_plan is for tensor parallelism. Pass parallel=Parallel(tensor=N) too.")
        if self.strategy == "none" and max(self.parallel.tensor, self.parallel.expert) > 1:
            raise ShardwiseError(
                "Tensor and expert parallelism divide the weights, and strategy='none' keeps them whole. To shard only "
                "within each group, pass strategy='optimizer' and as many replicas as there are groups."
            )

    @property
    def resident(self) -> bool:
        """Whether every rank keeps a gathered copy of the weights between passes."""
        return self.strategy != "full"

    @property
    def gathers(self) -> bool:
        """Whether unsharding needs other ranks."""
        return self.strategy != "none"
