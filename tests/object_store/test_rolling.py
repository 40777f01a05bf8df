"""`Checkpoints` and `Elastic` in a bucket: pruning, damage, and a job that has been replaced."""

import signal
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe

import pytest
import torch.distributed as dist

import shardwise as sw
from shardwise.checkpoint.storage import lock
from tests.checkpoint.training import Net, build
from tests.elastic.jobs import Fault, Job, assert_undisturbed
from tests.elastic.test_saving import assert_holds_its_steps, die_once_saved, held_save
from tests.elastic.training import Recipe
from tests.object_store.support import DEADLINE, Hold, stamped, version_in
from tests.support import processes
from tests.support.buckets import DROP, with_variables

LEASE = 1.0


def _folders(bucket):
    return sorted({key.split("/")[1] for key in bucket.objects("run/step-")})


def _save_steps(url, steps, sharding, **options):
    with sw.Checkpoints(url, keep=2) as checkpoints:
        resumed = checkpoints.resume(*build(sharding=sharding))
        for step in steps:
            checkpoints.save(step, *stamped(step, sharding=sharding), **options)
    return resumed and resumed.step


@pytest.mark.parametrize("options", [{"wait": False}, {"format": "megatron"}])
def test_the_newest_stay_and_another_world_size_resumes(ranks, bucket, options):
    url = bucket.url("run")
    assert ranks.run(2, with_variables, bucket.variables, _save_steps, url, [1, 2, 3], {}, **options) == [None] * 2
    assert _save_steps(url, [3, 4], None, **options) == 3
    assert _folders(bucket) == ["step-00000003", "step-00000004"]
    assert [version_in(f"{url}/{name}") for name in _folders(bucket)] == [3, 4]


def test_ranks_that_each_save_a_plain_model_share_the_folder(ranks, bucket):
    ranks.run(2, with_variables, bucket.variables, _save_each_alone, bucket.url("run"))
    assert [version_in(bucket.url(f"run/{name}")) for name in _folders(bucket)] == [2, 3]


def _save_each_alone(url):
    with sw.Checkpoints(url, keep=2) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, *stamped(step))
            dist.barrier()


@pytest.mark.parametrize("lost", ["rank0.safetensors", "shardwise.json"])
def test_a_damaged_checkpoint_is_passed_over_and_kept_until_its_step_is_saved_again(bucket, caplog, lost):
    url = bucket.url("run")
    _save_steps(url, [1, 2], None)
    bucket.delete(next(key for key in bucket.objects("run/step-00000002") if key.endswith(lost)))
    assert _save_steps(url, [], None) == 1 and "step 2 is damaged" in caplog.text
    assert "run/step-00000002/shardwise.json.damaged" in bucket.objects()
    assert _save_steps(url, [2], None) == 1
    assert version_in(f"{url}/step-00000002") == 2 and len(bucket.objects("run/step-00000002")) == 3


def test_a_lone_checkpoint_without_its_manifest_is_an_error_and_a_first_save_that_failed_is_none(bucket, monkeypatch):
    monkeypatch.setenv("SHARDWISE_STORE_TIMEOUT", "0.3")
    url = bucket.url("run")
    bucket.proxy.rule = lambda request: DROP if request.is_conditional_put and request.key.endswith(".json") else None
    with pytest.raises(sw.CheckpointError, match="no whole reply"):
        _save_steps(url, [1], None)
    bucket.proxy.rule = lambda request: None
    assert _save_steps(url, [2], None) is None and _folders(bucket) == ["step-00000002"]
    bucket.delete("run/step-00000002/shardwise.json")
    with pytest.raises(sw.CheckpointError, match="lacks its manifest"):
        _save_steps(url, [], None)


def test_diverged_weights_replace_nothing(bucket):
    with sw.Checkpoints(bucket.url("run"), keep=1) as checkpoints:
        checkpoints.save(1, *stamped(1))
        for step in (1, 2):
            model = Net()
            model.unused.data.fill_(float("nan"))
            checkpoints.save(step, model)
        assert checkpoints.steps() == [1] and _folders(bucket) == ["step-00000001", "step-00000002.diverged"]
        assert version_in(checkpoints.path(1)) == 1


def _job(url, host, descriptor):
    """Saves each step that it is sent, or resumes, and answers with the outcome."""
    connection = Connection(descriptor)
    lock.LEASE_SECONDS, lock.namespace = LEASE, lambda kind: host
    checkpoints = sw.Checkpoints(url, keep=1)
    while True:
        try:
            if (step := connection.recv()) is None:
                connection.send(checkpoints.resume(*build()).step)
            else:
                checkpoints.mark_sound(step)
                connection.send(checkpoints.save(step, *stamped(step)) or "saved")
        except sw.CheckpointError as error:
            connection.send(str(error))


class Holder:
    def __init__(self, process, connection, proxy):
        self.process, self.send, self._connection, self.proxy = process, connection.send, connection, proxy

    def answer(self):
        assert self._connection.poll(DEADLINE)
        return self._connection.recv()

    def ask(self, step=None):
        self.send(step)
        return self.answer()


@contextmanager
def _holders(bucket, *hosts):
    with ExitStack() as stack:
        started = []
        for host in hosts:
            (ours, theirs), proxy = Pipe(), bucket.another_proxy()
            with theirs:
                arguments = bucket.url("run"), host, theirs.fileno()
                process = processes.start(_job, *arguments, variables=proxy.variables, pass_fds=[theirs.fileno()])
            stack.callback(processes.kill, [process])
            started.append(Holder(process, ours, proxy))
        yield started


def test_a_second_job_is_refused_until_the_first_is_dead(bucket):
    with _holders(bucket, "a", "b") as (first, second):
        assert first.ask(1) == "saved"
        time.sleep(2 * LEASE)
        assert "is in use by a job that is still going" in second.ask()
        assert first.ask(2) == "saved"
        processes.kill([first.process])
        assert second.ask() == 2


def _is_announcement(request):
    return request.key.endswith("-lease") and b"step-00000002" in request.body


MOMENTS = {
    "upload": (lambda request: request.key.endswith(".safetensors") and request.method == "PUT", 1),
    "announcement": (_is_announcement, 1),
    "commit": (lambda request: request.is_conditional_put and request.key.endswith("2/shardwise.json"), 2),
    "pruning": (lambda request: "removal" in request.key, 2),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_job_that_was_replaced_changes_nothing_that_its_successor_sees(bucket, moment):
    """The first job freezes with a request under way, which arrives after the second has resumed and saved."""
    matches, resumed = MOMENTS[moment]
    with _holders(bucket, "a", "b") as (first, second):
        assert first.ask(1) == "saved"
        first.proxy.rule = hold = Hold(matches)
        first.send(2)
        hold.wait()
        first.process.send_signal(signal.SIGSTOP)
        assert second.ask() == resumed
        steps = sw.Checkpoints(bucket.url("run")).steps()
        manifests = [bucket.get(f"run/step-{step:08d}/shardwise.json") for step in steps]

        hold.release()
        first.process.send_signal(signal.SIGCONT)
        assert "This job has lost" in first.answer() and "This job has lost" in first.ask(3)
        assert sw.Checkpoints(bucket.url("run")).steps() == steps == [2, 1][2 - resumed :]
        assert [bucket.get(f"run/step-{step:08d}/shardwise.json") for step in steps] == manifests
        assert [version_in(bucket.url(f"run/step-{step:08d}")) for step in steps] == steps
        assert second.ask(4) == "saved" and _folders(bucket) == ["step-00000004"]


def _elastic(bucket, **options):
    return Recipe(elastic={"checkpoint_dir": bucket.url("run"), **options})


@pytest.fixture
def inherited(bucket, monkeypatch):
    """The bucket, for processes that `Job` starts."""
    monkeypatch.setattr(processes, "ENVIRONMENT", processes.ENVIRONMENT | bucket.variables)
    return bucket


def test_an_elastic_job_loses_rank_0_and_every_copy_and_falls_back_to_the_bucket(inherited, tmp_path):
    recipe = _elastic(inherited, save_every=3)
    with Job(tmp_path, 3, recipe, [Fault(who, 5, "commit", die_once_saved) for who in (0, 1)]) as job:
        outcomes = job.finish()
        assert "from a checkpoint, which lost 2 steps" in job.log
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[2])


def test_a_background_save_to_a_bucket_that_a_death_cuts_short_is_made_again(inherited, tmp_path):
    recipe = replace(_elastic(inherited, save_every=4), steps=7)
    with Job(tmp_path, 3, recipe, [held_save(tmp_path, 1, until=1), Fault(0, 5, "backward")]) as job:
        assert_undisturbed(job.finish(), recipe, tmp_path, survivors=[1, 2])
    assert_holds_its_steps(sw.Checkpoints(inherited.url("run")), [5, 7], tmp_path)


def test_ranks_that_lose_their_store_meet_in_the_bucket_and_save(inherited, tmp_path):
    recipe = replace(_elastic(inherited), steps=10**6)
    with Job(tmp_path, 2, recipe, [Fault(1, 2, "forward", signal.SIGCONT)]) as job:
        job.wait_for_fault(0)
        job.store = None
        outcomes = job.finish()
    assert len(outcomes) == 2
    (step,) = sw.Checkpoints(inherited.url("run")).steps()
    assert all(f"so these ranks stop. Step {step} is saved" in str(each["error"]) for each in outcomes.values())
    recipe = replace(recipe, steps=step + 2)
    with Job(tmp_path, 1, recipe) as job:
        outcomes = job.finish()
    assert outcomes[0]["calls"][0] == ("gradients", step, 1)
    assert_undisturbed(outcomes, recipe, tmp_path)
