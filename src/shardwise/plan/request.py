"""What `shardwise plan` is asked."""

from dataclasses import dataclass

from shardwise.train.settings import Settings

USABLE = 0.9
"""The share of a memory that a plan may fill. The rest is for NCCL, fragmentation, and the driver or the system."""

PASSED_ON = ("reduce_dtype", "replicas", "optimizer", "lora_rank", "quantize", "seq_len", "micro_batch_tokens", "keep")
"""The options that go to `shardwise train` as they are, unless they have its defaults."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """Each field is the option of the same name, so any change to one is a change that a user can make."""

    model: str
    revision: str | None = None
    ranks: int
    ranks_per_host: int = 8
    memory: int | None = None
    host_memory: int | None = None
    microbatches: int = 1

    strategy: str | None = None
    precision: str = "bf16"
    reduce_dtype: str = Settings.reduce_dtype
    optimizer: str = Settings.optimizer
    lora_rank: int = Settings.lora_rank
    quantize: str | None = Settings.quantize
    seq_len: int | None = Settings.seq_len
    micro_batch_tokens: int = Settings.micro_batch_tokens
    keep: int = Settings.keep
    replicas: int | None = None
    context: int | None = None
    tensor: int | None = None
    expert: int | None = None
    """None leaves each to the plan, which also adds the next two where they help."""
    tile_tokens: int = Settings.tile_tokens
    offload_inputs: bool = Settings.offload_inputs

    @property
    def settings(self) -> Settings:
        passed = {name: getattr(self, name) for name in PASSED_ON}
        passed |= {name: getattr(self, name) or 1 for name in ("replicas", "context", "tensor", "expert")}
        return Settings(
            model=self.model, data="", out="", precision=self.precision, strategy=self.strategy or "full", **passed
        )

    @property
    def shards(self) -> int:
        """The ranks of a replica."""
        return self.ranks // (self.replicas or 1)

    @property
    def local_ranks(self) -> int:
        """On the first host, which is the fullest."""
        return min(self.ranks, self.ranks_per_host)
