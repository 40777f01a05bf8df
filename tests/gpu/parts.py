"""What `python -m tests.gpu` runs, in parts of at most 9 minutes, the most valuable first.

The budgets are estimates for one H100 with 16 cores. Jobs that time nothing run side by side.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.catalogue import BENCHMARKS, SMOLLM2_SHAPE, TRAINING, lacking
from tests.gpu.budget import Job

_FULL_SIZE = f"--model {SMOLLM2_SHAPE} --random-weights --device cuda --tokens 2048 --warmup 2 --steps 3 --rounds 1"
# DeepSpeed is left out, as it takes minutes to compile its collectives for the CPU on first use.
TOY_SIZE = (
    "--model tiny --device cpu --tokens 8 --warmup 1 --steps 1 --rounds 1 --pairs 2 --depths 1 "
    "--contenders shardwise fsdp2 no-communication grads optimizer none ddp"
)


@dataclass(frozen=True)
class Tests:
    files: str
    """Of tests/gpu, without `test_` and `.py`."""
    seconds: int
    keyword: str = ""
    needs: tuple[str, ...] = ()
    """Without these all its files skip themselves, which pytest reports as a failure."""

    def job(self, name: str, gpus: int, out: Path) -> Job:
        """With no GPU it only collects the tests."""
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu"]
        command += ["--continue-on-collection-errors", "-k", self.keyword, *["--collect-only", "-q"] * (not gpus)]
        files = [f"tests/gpu/test_{each}.py" for each in self.files.split()]
        skip = lacking(["pytest", "pytest_timeout", *self.needs])
        return Job(name, command + files, self.seconds, alone=False, skip=skip)


@dataclass(frozen=True)
class Benchmark:
    seconds: int
    options: str = ""
    is_timed: bool = True
    least_gpus: int = 1

    def job(self, name: str, gpus: int, out: Path) -> Job:
        """With no GPU it runs on the CPU at toy size."""
        size = f"{_FULL_SIZE} --ranks {gpus} {self.options}" if gpus else TOY_SIZE
        command = [sys.executable, "-m", "benchmarks", name, *size.split(), "--json", str(out / f"{name}.json")]
        skip = f"needs {self.least_gpus} GPUs" if 0 < gpus < self.least_gpus else BENCHMARKS[name].why_unavailable()
        return Job(name, command, self.seconds, self.is_timed, skip)


PARTS: dict[int, dict[str, Tests | Benchmark]] = {
    1: {
        "training": Tests("training precisions all_to_all", 280),
        "parity-nccl": Tests("parity", 280, "not ranks_share_a_gpu"),
        "parity-gloo": Tests("parity", 280, "ranks_share_a_gpu"),
        "updates": Tests("optim", 280),
        "fine-tuning": Tests("attention train", 280, needs=TRAINING),
        "step": Benchmark(80),
        "traffic": Benchmark(60),  # The step in bf16.
        "host": Benchmark(50),
        "checkpoint": Benchmark(65),
    },
    2: {
        "low-precision": Tests("low_precision", 260),
        "layouts": Tests("context parallel", 260, needs=("transformers",)),
        "faults": Tests("diagnosis alone recovery", 260),
        "adapters": Tests("adapters", 260, needs=TRAINING),
        "rewards": Tests("rollout grpo", 260, needs=("transformers",)),
        "train": Benchmark(90),
        "context": Benchmark(80, "--tokens 8192"),
        "optimizers": Benchmark(70),
        "kernel": Benchmark(35),
    },
    3: {
        "habits": Tests("habits overlap", 170),
        "state": Benchmark(170, is_timed=False),
        "memory": Benchmark(170, is_timed=False),
        "growth": Benchmark(170, is_timed=False),
        "parallel": Benchmark(60, least_gpus=2),
        "recovery": Benchmark(95, least_gpus=2),
        "offload": Benchmark(65),
        "moments": Benchmark(60),
        "strategies": Benchmark(45),
        "rollout": Benchmark(40),
    },
}
