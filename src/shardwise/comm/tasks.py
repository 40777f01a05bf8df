"""Processes that srun or mpirun started: reading their variables, and giving them torchrun's."""

import os
import re
import zlib
from dataclasses import dataclass

from shardwise.comm.loopback import LOOPBACK
from shardwise.errors import ShardwiseError

# Rank, size, local rank and local size, from Open MPI, MVAPICH and Hydra (MPICH, Intel MPI).
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_LAST_ORDINARY_STEP = 0xFFFFFFF0  # Slurm numbers a batch script and salloc's shell above this.
_PORTS = range(20000, 30000)  # Below those that Linux gives to outgoing connections.
_TORCHRUN_PORT = 29500


@dataclass(frozen=True)
class Task:
    """One of several processes that were started together. A field is None where the launcher does not tell."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    node: int | None
    one_per_host: bool
    first_host: str | None
    default_port: int

    def address(self) -> str:
        if address := os.environ.get("MASTER_ADDR") or (LOOPBACK if self.local_size == self.size else self.first_host):
            return address
        raise ShardwiseError(
            f"{self.launcher} started {self.size} tasks, and does not say which host has the first. Set MASTER_ADDR to "
            "that host's name for every task."
        )

    def port(self) -> int:
        return _number("MASTER_PORT") or self.default_port


def is_launched() -> bool:
    """Whether this process has torchrun's variables, which win over those of srun and mpirun."""
    return bool(os.environ.get("RANK") and os.environ.get("WORLD_SIZE"))


def export_task() -> None:
    """Give a task of srun or mpirun torchrun's variables. Raise for one of several ranks that cannot find the rest."""
    if is_launched():
        return
    rank, size, task = _number("RANK"), _number("WORLD_SIZE"), current_task()
    if task is None:
        if rank or (size or 1) > 1:
            known, lacking = (f"RANK is {rank}", "WORLD_SIZE") if rank else (f"WORLD_SIZE is {size}", "RANK")
            raise ShardwiseError(
                f"{known} but {lacking} is not set, so this process would train alone. Set both, or start the ranks "
                "with `shardwise run`, torchrun, srun or mpirun. To run alone, set neither."
            )
        return
    for name, given, actual in (("RANK", rank, task.rank), ("WORLD_SIZE", size, task.size)):
        if given not in (None, actual):
            raise ShardwiseError(
                f"{name} is {given}, but this is task {task.rank} of the {task.size} that {task.launcher} started. "
                f"Unset {name}, or set both RANK and WORLD_SIZE for each task."
            )
    variables = {
        "RANK": task.rank,
        "WORLD_SIZE": task.size,
        "LOCAL_RANK": task.local_rank,
        "LOCAL_WORLD_SIZE": task.local_size,
        "GROUP_RANK": task.node,
        "MASTER_ADDR": task.address(),
        "MASTER_PORT": task.port(),
    }
    os.environ.update({name: str(value) for name, value in variables.items() if value is not None})


def current_task() -> Task | None:
    """None unless srun or mpirun started this process as one of several."""
    # Inside an allocation mpirun starts its daemons with srun, and its ranks inherit the daemons' variables.
    task = _mpi_task() or _slurm_task()
    if task and not 0 <= task.rank < task.size:
        raise ShardwiseError(
            f"The variables of {task.launcher} make this task {task.rank} of {task.size}, which cannot be. Unset those "
            "that are left from another job, or set RANK and WORLD_SIZE."
        )
    return task if task and task.size > 1 else None


def _mpi_task() -> Task | None:
    for names in _MPI_VARIABLES:
        rank, size, local_rank, local_size = map(_number, names)
        if rank is None or size is None:
            continue
        if local_size is None and (rank, size) == (_number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS")):
            continue  # srun --mpi=pmi2 sets PMI_RANK and PMI_SIZE itself, and Slurm's own variables say more.
        job = os.environ.get("PMIX_NAMESPACE") or os.environ.get("OMPI_MCA_ess_base_jobid")  # noqa: SIM112
        port = _port_for(job) if job else _TORCHRUN_PORT
        node = 0 if local_size == size else None
        return Task("mpirun", rank, size, local_rank, local_size, node, local_size == 1, None, port)
    return None


def _slurm_task() -> Task | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun sets the variables of a step.
    rank, size, step = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS"), _number("SLURM_STEP_ID") or 0
    if rank is None or size is None or step > _LAST_ORDINARY_STEP or (rank == 0 and _typed_at_a_slurm_shell()):
        return None
    hosts, node = os.environ.get("SLURM_STEP_NODELIST", ""), _number("SLURM_NODEID") or 0
    counts = _task_counts(os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if not counts and hosts and not re.search(r",|\[[^]]*-", hosts):
        counts = [size]
    return Task(
        "srun",
        rank,
        size,
        local_rank=_number("SLURM_LOCALID"),
        local_size=counts[node] if node < len(counts) else None,
        node=node,
        one_per_host=size == (len(counts) or _number("SLURM_STEP_NUM_NODES")),
        first_host=re.sub(r"\[(\d+)[^]]*\]", r"\1", hosts).split(",")[0] or None,  # gpu[07-09,12],big1 gives gpu07.
        default_port=_port_for(f"{os.environ.get('SLURM_JOB_ID')}.{step}"),
    )


def _typed_at_a_slurm_shell() -> bool:
    """`srun -n 4 --pty bash` is a step of four tasks, but a command typed there runs only once.

    SLURM_PTY_PORT alone does not tell, because the tasks of an srun typed there inherit it. They have no terminal. And
    only an interactive shell gives a command a process group of its own, which `srun --pty python` does not get.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return os.getpgrp() != os.getsid(0)


def _task_counts(text: str) -> list[int]:
    """Slurm writes 2, 2, 2, 1 as 2(x3),1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def _port_for(job: str) -> int:
    """The same for all tasks of a job, and most likely another for each job that shares the host."""
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


def _number(name: str) -> int | None:
    if not (text := os.environ.get(name)):
        return None
    try:
        return int(text)
    except ValueError:
        raise ShardwiseError(f"{name} is {text!r}. Set it to a whole number, or unset it.") from None
