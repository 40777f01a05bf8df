"""Which benchmarks there are. Each is a module of that name with a `run(settings)`, and none is imported here."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec


@dataclass(frozen=True)
class Benchmark:
    seconds: int
    """Its budget under `python -m tests.gpu`."""
    alone: bool = True
    """Whether other work on the GPU would spoil its figures."""
    needs: tuple[str, ...] = ("transformers",)


_TRAINING = ("transformers", "accelerate", "filelock", "matplotlib", "pyarrow", "tqdm")

BENCHMARKS = {
    "step": Benchmark(50),
    "host": Benchmark(25),
    "strategies": Benchmark(30),
    "traffic": Benchmark(30),
    "checkpoint": Benchmark(35),
    "recovery": Benchmark(75),
    "rollout": Benchmark(30),
    "memory": Benchmark(160, alone=False),
    "state": Benchmark(160, alone=False),
    "offload": Benchmark(40),
    "train": Benchmark(50, needs=_TRAINING),
    "kernel": Benchmark(20),
    "optimizers": Benchmark(40),
    "growth": Benchmark(160, alone=False, needs=_TRAINING),
    "scale": Benchmark(160, alone=False),
    "convergence": Benchmark(160, alone=False, needs=_TRAINING),
}
BY_NAME_ONLY = {
    "goodput": Benchmark(0),
    "context": Benchmark(0),
    "parallel": Benchmark(0),
    "parallel_scale": Benchmark(0),
    "diagnosis": Benchmark(0),
    "servers": Benchmark(0, needs=("transformers", "vllm")),
    "bucket": Benchmark(0, needs=("transformers", "obstore", "s3fs")),
}
"""These are long, or need a server that pip does not install. Neither `all` nor `python -m tests.gpu` runs them."""


def lacking(modules: Iterable[str]) -> str:
    """Why something that needs `modules` cannot run here, or nothing if it can."""
    missing = [module for module in modules if find_spec(module) is None]
    return f"needs {', '.join(missing)}. Run: pip install {' '.join(missing)}" if missing else ""
