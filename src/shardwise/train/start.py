"""The ways into a run: in this process alone, on ranks that we launch, or as a rank that torchrun launched."""

import json
import os
import pkgutil
import socket
from contextlib import ExitStack
from dataclasses import asdict

import torch

import shardwise as sw
from shardwise import comm
from shardwise.launch import MOST_RESPAWNS
from shardwise.launch.console import describe, say
from shardwise.launch.environment import default_nproc, launched_world_size
from shardwise.launch.processes import Program
from shardwise.launch.supervisor import launch
from shardwise.train.elastic_loop import ElasticLoop
from shardwise.train.folder import Recipe, RunFolder
from shardwise.train.job import BaseJob, Job
from shardwise.train.loop import Loop
from shardwise.train.settings import Settings


def train(settings: Settings, nproc: int | None = None, kind: type[BaseJob] = Job) -> int:
    """Run a job of this `kind` and return its exit code."""
    launched = launched_world_size()
    if launched and nproc and nproc != launched and not sw.joining():
        raise sw.ShardwiseError(f"The launcher started {launched} ranks, not {nproc}. Leave out --nproc.")
    ranks = launched or nproc or default_nproc()
    if not launched and 0 < torch.cuda.device_count() < ranks:
        raise sw.ShardwiseError(
            f"--nproc {ranks} needs a GPU for each rank, and there are {torch.cuda.device_count()}."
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
    with folder.locked():  # Only a check: rank 0 takes the lock for the run, and reviews the folder again under it.
        verdict = folder.review(job.recipe())
    if verdict.finished:
        say("\n".join(verdict.notes))
        return 0
    del job
    arguments = [f"{kind.__module__}:{kind.__name__}", json.dumps(asdict(settings))]
    program = Program("function", f"{__name__}:{_as_our_rank.__name__}", arguments)
    return launch(program, nproc=ranks, grace=settings.timeout, respawns=MOST_RESPAWNS * settings.respawn)


def _as_our_rank(kind_name: str, settings: str) -> int:
    kind: type[BaseJob] = pkgutil.resolve_name(kind_name)
    return run_rank(kind.prepare(kind.settings_type(**json.loads(settings)), offline=True, quiet=True))


def _as_rank_of_another_launcher(settings: Settings, kind: type[BaseJob]) -> int:
    """No process of ours came first. So each rank prepares, all but one finding the caches full, before they meet."""
    problem = None
    try:
        job = kind.prepare(settings, quiet=os.environ.get("LOCAL_RANK", "0") != "0")
    except Exception as error:
        problem = describe(error)
    team = comm.world()
    try:
        if problem := next(filter(None, team.exchange(problem)), None):
            raise sw.ShardwiseError(problem)
        return run_rank(job)
    except Exception as error:
        if _speaks_for_this_host(team, error):
            raise
        return 1


def _speaks_for_this_host(team: comm.Team, error: Exception) -> bool:
    """Every rank ends on the first one's failure, and each host's log needs it once. Waits for no other rank."""
    if team.store is None:
        return True
    comm.publish_failure(team.store, f"Rank {team.rank} failed: {describe(error)}")
    try:
        return team.store.add(f"told/{os.environ.get('GROUP_RANK', socket.gethostname())}", 1) == 1
    except RuntimeError:  # The store has gone with the launcher that held it.
        return True


def run_rank(job: BaseJob) -> int:
    """Collective over the world: take this rank's part in the job, and return its exit code."""
    device, team = sw.init(), comm.world()
    folder = RunFolder(job.settings.out)
    recipe: Recipe | None = None
    finished = False
    with ExitStack() as held:
        with team.together():
            if team.rank == 0 and not sw.joining():
                held.enter_context(folder.locked())
                recipe = job.recipe()
                verdict = folder.review(recipe)
                finished = verdict.finished
                for note in verdict.notes if finished else job.data_notes + verdict.notes:
                    say(note)
        if any(team.exchange(finished)):
            return 0
        return (ElasticLoop if job.settings.copies > 1 else Loop)(job, recipe, device).run()
