"""Which benchmarks there are. Each is a module of that name with a `run(settings)`, and none is imported here."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

SMOLLM2_SHAPE = "benchmarks/smollm2-135m"
"""A folder with only a config."""
TRAINING = ("transformers", "accelerate", "peft", "chardet", "xopen", "matplotlib", "pyarrow", "tqdm")
"""What `shardwise train` imports."""


@dataclass(frozen=True)
class Benchmark:
    defaults: dict[str, Any] = field(default_factory=dict)
    """Where the settings of its published figures differ from those of `Settings`."""
    needs: tuple[str, ...] = ("transformers",)
    needs_weed: bool = False

    def why_unavailable(self) -> str:
        if self.needs_weed and not shutil.which("weed"):
            return "needs SeaweedFS's `weed` on the PATH. conda-forge has it, as seaweedfs"
        return lacking(self.needs)


BENCHMARKS = {
    "step": Benchmark({"tokens": (256, 32), "rounds": 3, "steps": 2}),
    "strategies": Benchmark({"tokens": (32,), "rounds": 3, "steps": 2}),
    "lockstep": Benchmark({"tokens": (32,), "pairs": 60}),
    "host": Benchmark({"steps": 3}),
    "traffic": Benchmark({"model": SMOLLM2_SHAPE, "random_weights": True, "tokens": (2,), "warmup": 1, "steps": 1}),
    "train": Benchmark({"steps": 4}, TRAINING),
    "context": Benchmark({"tokens": (8192,), "layers": 6, "steps": 2}),
    "parallel": Benchmark({"rounds": 3}),
    "checkpoint": Benchmark({"tokens": (32,)}),
    "bucket": Benchmark({"tokens": (32,), "warmup": 1, "steps": 3}, ("transformers", "obstore", "s3fs"), True),
    "memory": Benchmark(),
    "recovery": Benchmark({"steps": 3, "rounds": 2}),
    "goodput": Benchmark({"tokens": (32,)}),
    "diagnosis": Benchmark({"tokens": (32,)}),
    "rollout": Benchmark(),
    "servers": Benchmark({"tokens": (32,)}, ("transformers", "vllm")),
    "optimizers": Benchmark({"steps": 3, "depths": (1, 4)}),
    "moments": Benchmark({"steps": 3}, TRAINING),
    "kernel": Benchmark(),
    "state": Benchmark(),
    "plan": Benchmark(needs=TRAINING),
    "offload": Benchmark(),
    "scale": Benchmark(),
    "parallel_scale": Benchmark(),
    "growth": Benchmark(needs=TRAINING),
}


def lacking(modules: Iterable[str]) -> str:
    """Why something that needs `modules` cannot run here, or nothing if it can."""
    missing = [module for module in modules if find_spec(module) is None]
    return f"needs {', '.join(missing)}. Run: pip install {' '.join(missing)}" if missing else ""
