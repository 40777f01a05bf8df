"""The ways into a run: in this process alone, on ranks that we launch, or as a rank that torchrun launched."""

import json
import os
import pkgutil
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from functools import cache

import torch
import torch.distributed as dist

import shardwise as sw
from shardwise import comm
from shardwise.checkpoint.storage import Lock, lock_for
from shardwise.elastic import run_restarting
from shardwise.launch import MOST_RESPAWNS
from shardwise.launch.console import describe, say
from shardwise.launch.environment import default_nproc, launched_world_size
from shardwise.launch.processes import Program
from shardwise.launch.supervisor import launch
from shardwise.train.elastic_loop import ElasticLoop
from shardwise.train.folder import Recipe, RunFolder
from shardwise.train.job import BaseJob, Job
from shardwise.train.loop import Loop
from shardwise.train.resuming import review
from shardwise.train.settings import Settings


def train(settings: Settings, nproc: int | None = None, kind: type[BaseJob] = Job) -> int:
    """Run a job of this `kind` and return its exit code."""
    launched = launched_world_size()
    if launched and nproc and nproc != launched and not sw.joining():
        raise sw.ShardwiseError(f"The launcher started {launched} ranks, not {nproc}. Leave out --nproc.")
    ranks = launched or nproc or default_nproc()
    if not launched and 0 < torch.cuda.device_count() < ranks:
        raise sw.ShardwiseError(
            f"--nproc {ranks} needs a GPU for each rank, and this host has {torch.cuda.device_count()}. Leave out "
            "--nproc. To try several ranks on the CPU, hide the GPUs with CUDA_VISIBLE_DEVICES=''."
        )
    if not sw.joining():
        settings.check_ranks(ranks)
    if launched and settings.respawn:
        raise sw.ShardwiseError("Only the launcher can start ranks. Give --respawn to `shardwise run` instead.")
    if launched:
        return _as_rank_of_another_launcher(settings, kind)

    folder = RunFolder(settings.out)
    folder.check_ours()  # Before the slow part.
    job = kind.prepare(settings)
    if ranks == 1:
        return run_rank(job)
    with closing(lock_for(folder.path)) as lock:  # Only a check: the ranks take the lock, and review it again.
        lock.take()
        decision = review(folder, job)
    if decision.finished:
        say("\n".join(decision.notes))
        return 0
    arguments = [f"{kind.__module__}:{kind.__name__}", json.dumps(asdict(job.settings))]
    del job
    program = Program("function", f"{__name__}:{_as_our_rank.__name__}", arguments)
    respawns = MOST_RESPAWNS * settings.respawn
    return launch(program, nproc=ranks, grace=settings.timeout, respawns=respawns, elastic=settings.copies > 1)


def _as_our_rank(kind_name: str, fields: str) -> int:
    kind: type[BaseJob] = pkgutil.resolve_name(kind_name)
    settings = kind.settings_type(**json.loads(fields))
    return _take_part(settings, cache(lambda: kind.prepare(settings, offline=True, quiet=True)))


def _as_rank_of_another_launcher(settings: Settings, kind: type[BaseJob]) -> int:
    """No process of ours came first. So each rank prepares, all but one finding the caches full, before they meet."""
    quiet = os.environ.get("LOCAL_RANK", "0") != "0"
    prepared = cache(lambda: _try_to_prepare(settings, kind, quiet))

    def agreed_job() -> BaseJob:
        (job, problem), host_group = prepared(), comm.world()
        # A branch or the date may have moved between two ranks' questions, and rank 0's answers hold.
        own = job and {"revision": job.settings.revision, "template_date": job.settings.template_date}
        first = host_group.exchange(own)[0]
        if own and first and own != first:
            job, problem = _try_to_prepare(replace(settings, **first), kind, quiet)
        if (problem := next(filter(None, host_group.exchange(problem)), None)) or job is None:
            raise sw.ShardwiseError(problem)
        return job

    try:
        return _take_part(settings, agreed_job)
    except Exception as error:
        if not dist.is_initialized() or _speaks_for_this_host(comm.world(), error):
            raise
        return 1


def _try_to_prepare(settings: Settings, kind: type[BaseJob], quiet: bool) -> tuple[BaseJob | None, str | None]:
    try:
        return kind.prepare(settings, quiet=quiet), None
    except Exception as error:
        return None, describe(error)


def _speaks_for_this_host(host_group: comm.HostGroup, error: Exception) -> bool:
    """Every rank ends on the first one's failure, and each host's log needs it once. Waits for no other rank."""
    if host_group.store is None:
        return True
    comm.publish_failure(host_group.store, f"Rank {host_group.rank} failed: {describe(error)}")
    try:
        return host_group.store.add(f"told/{os.environ.get('GROUP_RANK', socket.gethostname())}", 1) == 1
    except RuntimeError:  # The store has gone with the launcher that held it.
        return True


def run_rank(job: BaseJob) -> int:
    """Collective over the world: take this rank's part in the job, and return its exit code."""
    return _take_part(job.settings, lambda: job)


def _take_part(settings: Settings, prepare: Callable[[], BaseJob]) -> int:
    with closing(lock_for(RunFolder(settings.out).path)) as lock:
        if settings.copies > 1 and not dist.is_initialized():
            return run_restarting(lambda: _build(prepare(), lock), settings.timeout, RunFolder(settings.out).path)
        return _build(prepare(), lock)()


def _build(job: BaseJob, lock: Lock) -> Callable[[], int]:
    """Collective. Take the folder and make the model. Returns what is left to do."""
    device, host_group = sw.init(), comm.world()
    folder = RunFolder(job.settings.out)
    if not sw.joining():
        with host_group.raise_on_all_ranks():
            if host_group.rank == 0:
                folder.check_ours()
        lock.acquire(host_group)
    decided = None
    with host_group.raise_on_all_ranks():
        if host_group.rank == 0:
            decision = review(folder, job)
            decided = decision.finished, asdict(decision.recipe)
            for note in [] if sw.joining() else decision.notes if decision.finished else job.notes + decision.notes:
                say(note)
    finished, fields = host_group.exchange(decided)[0]
    if finished:
        return lambda: 0
    recipe = Recipe(**fields)
    with host_group.raise_on_all_ranks():
        if job.data.fingerprint != recipe.data_fingerprint:
            raise sw.ShardwiseError("This rank's data gives other tokens than rank 0's. Give all hosts the same files.")
        if job.pretrained.fingerprint() != recipe.model_fingerprint:
            raise sw.ShardwiseError("This rank's MODEL has other files than rank 0's. Give all hosts the same model.")
    return (ElasticLoop if job.settings.copies > 1 else Loop)(job, recipe, device, lock).run
