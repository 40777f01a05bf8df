"""The host of the job's store is lost like any other. Here a host is some ranks, and a process with its store."""

import json
import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from shardwise.checkpoint.storage import write_once
from shardwise.elastic.membership.admission import Admission
from shardwise.elastic.membership.chair import Chair
from shardwise.elastic.membership.decision import Round
from shardwise.elastic.membership.fence import Fence
from shardwise.elastic.membership.watchdog import Member
from shardwise.launch import keys
from shardwise.object_store import locate
from tests.elastic.jobs import Fault, Job, assert_undisturbed
from tests.elastic.training import Recipe
from tests.support import processes


def _recipe(folder, **options):
    return Recipe(elastic={"checkpoint_dir": folder / "saves", "timeout": 4, **options})


def _run(folder, recipe, faults, hosts, joins=()):
    with Job(folder, len(hosts) - len(joins), recipe, faults, joins, hosts=hosts, standbys=True) as job:
        outcomes = job.finish()
        assert all(map(job.has_fired, range(len(faults))))
        return outcomes, job.log if (folder / "log").exists() else ""


@pytest.mark.parametrize("second", ["forward", "quorum formed", pytest.param("regrouped", marks=pytest.mark.slow)])
def test_the_store_moves_twice_and_no_step_is_lost(tmp_path, second):
    recipe = _recipe(tmp_path, copies=3)
    faults = [
        Fault(0, 1, "backward", with_host=True),
        Fault(1, 3 if second == "forward" else 1, second, with_host=True),
    ]
    outcomes, log = _run(tmp_path, recipe, faults, [0, 1, 2])
    assert "from a checkpoint" not in log and "silent" not in log
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[2])


def test_a_rank_joins_after_the_move_and_the_fence_may_be_a_bucket(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(processes, "ENVIRONMENT", processes.ENVIRONMENT | bucket.variables)
    recipe = _recipe(tmp_path, checkpoint_dir=bucket.url("run"))
    outcomes, log = _run(tmp_path, recipe, [Fault(0, 1, "commit", with_host=True)], [0, 1, 1], joins=[3])
    assert "1 rank joined" in log and bucket.objects("run/.shardwise-quorum")
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[1, 2])


def test_a_frozen_host_0_that_wakes_after_the_job_has_ended_writes_nothing(tmp_path):
    recipe = _recipe(tmp_path, save_every=1, timeout=2)
    fault = Fault(0, 2, "publishing", signal.SIGSTOP, with_host=True)
    with Job(tmp_path, 3, recipe, [fault], hosts=[0, 1, 2], standbys=True) as job:
        outcomes = job.finish()
        before = sorted((tmp_path / "saves").glob("step-*/*"))
        assert job.has_fired(0) and job.wake_host(0) == [1]
        assert job.outcomes().keys() == {1, 2} and sorted((tmp_path / "saves").glob("step-*/*")) == before
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[1, 2])


def test_without_a_folder_the_loss_of_the_store_ends_the_job_and_names_the_cure(tmp_path):
    outcomes, _ = _run(tmp_path, Recipe(), [Fault(0, 1, "commit", with_host=True)], [0, 1])
    assert "give Elastic a checkpoint_dir" in str(outcomes[1]["error"])


class OwnFolders:
    def run(self, folder, at):
        from tests.elastic.training import elastic_run

        os.environ["SHARDWISE_FILE_TIMEOUT"] = "0"
        return elastic_run(_recipe(folder / os.environ["RANK"]), folder, at)


def test_hosts_that_do_not_share_the_folder_are_refused(tmp_path):
    outcomes, _ = _run(tmp_path, OwnFolders(), [], [0, 1])
    assert all("is not rank 0's" in str(outcome["error"]) for outcome in outcomes.values()) and len(outcomes) == 2


class JoinerElsewhere:
    def run(self, folder, at):
        from tests.elastic.training import elastic_run

        def await_refusal(moment, step):
            while moment == "commit" and not (folder / "outcome-1").exists():
                (folder / "join-0").touch()
                time.sleep(0.01)

        os.environ["SHARDWISE_FILE_TIMEOUT"] = "0"
        return elastic_run(_recipe(folder / os.environ["SHARDWISE_JOIN"]), folder, await_refusal)


def test_a_joiner_with_another_folder_is_refused_and_the_job_goes_on(tmp_path):
    outcomes, _ = _run(tmp_path, JoinerElsewhere(), [], [0, 1], joins=[0])
    assert f"is not the job's ({tmp_path}/0/saves" in str(outcomes.pop(1)["error"])
    assert_undisturbed(outcomes, Recipe(), tmp_path, survivors=[0])


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_of_many_writers_one_is_first_and_all_learn_which(tmp_path, request, place):
    path = tmp_path / "a" / "b" if place == "disk" else locate(request.getfixturevalue("bucket").url("a/b"))
    start = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        seen = set(pool.map(lambda number: (start.wait(), write_once(path, b"%d" % number))[1], range(8)))
    assert len(seen) == 1 and [each.name for each in path.parent.iterdir()] == ["b"]


class Metered:
    """A real store, with a count of the bytes that are read from it."""

    def __init__(self):
        self._store, self.read = dist.HashStore(), Counter()

    def __getattr__(self, name):
        return getattr(self._store, name)

    def get(self, key):
        self.read[threading.get_ident()] += len(value := self._store.get(key))
        return value


def _decide(store, members, present, fence=None, moved_to=None, timeout=60.0):
    """A thread for each of the members that are `present`."""

    def take_part(member):
        options = {"moved_to": moved_to, "fence": fence, "timeout": timeout, "announce": lambda *_: None}
        chair = Chair(store, 0, members, admission=Admission(is_open=False), admitted=0, **options)
        return Round(store, 0, members, timeout, 60).decide(member, {"report": {"commits": 7}, "joiners": 0}, chair)

    with ThreadPoolExecutor(len(present)) as pool:
        (decision,) = {each.encode() for each in pool.map(take_part, present)}
    return json.loads(decision)


def _members(count):
    return [Member(str(rank), "", "", "", 0) for rank in range(count)]


def test_what_a_member_reads_of_a_quorum_does_not_grow_with_the_ranks():
    usual = {}
    for count in (8, 128):
        store, members = Metered(), _members(count)
        store.set(keys.exited("3"), "")
        assert _decide(store, members, members[:3] + members[4:])["lost"] == [[3, "its process ended"]]
        usual[count] = sorted(store.read.values())[-max(2, count // 10)]  # A busy machine makes a few more chairs.
    assert usual[128] == usual[8] < 200


@pytest.mark.parametrize("small_side_has_moved", [False, True])
def test_of_two_sides_that_each_have_a_store_the_larger_goes_on(tmp_path, small_side_has_moved):
    members, fence = _members(5), Fence(tmp_path, "job")
    moves = ["small:1", None] if small_side_has_moved else [None, "large:1"]
    with ThreadPoolExecutor() as pool:
        sides = zip((members[:2], members[2:]), moves, strict=True)
        small, large = pool.map(lambda side: _decide(dist.HashStore(), members, side[0], fence, side[1], 0.5), sides)
    assert small == large and [rank for rank, _ in large["lost"]] == [0, 1] and large["store"] == moves[1]
