"""Three hosts, which are network namespaces on one switch, each with a real launcher."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cli.commands import SHARDWISE, Command
from tests.elastic.jobs import assert_undisturbed
from tests.elastic.test_launchers import ROOT, outcomes, program, steps
from tests.elastic.training import Recipe
from tests.support.forked import enter_network

slow = pytest.mark.slow


def ip(*argv):
    subprocess.run(["ip", *argv], check=True, capture_output=True)


class Cluster:
    def __init__(self, stack, folder):
        self._stack, self.folder, self.launchers, self._latest = stack, folder, [], {}
        *self._hosts, self._switch = (f"sw{os.getpid()}{name}" for name in "012s")
        for name in (*self._hosts, self._switch):
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", self._switch, "link", "add", "switch", "up", "type", "bridge")
        for host, name in enumerate(self._hosts):
            ip("link", "add", "cable", "netns", name, "type", "veth", "peer", f"port{host}", "netns", self._switch)
            ip("-n", self._switch, "link", "set", f"port{host}", "master", "switch", "up")
            ip("-n", name, "address", "add", f"10.77.0.{host + 1}/24", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", name, "link", "set", device, "up")

    def start(self, *flags, ranks=(1, 1, 1), elastic=(), **plan):
        options = {"checkpoint_dir": str(self.folder / "saves"), "timeout": 4, **dict(elastic)}
        self.launch(program(self.folder, elastic=options, **plan), ranks, *flags)

    def launch(self, job, ranks, *flags):
        self._job = job
        for host, count in enumerate(ranks):
            placing = f"--nnodes={len(ranks)}", f"--node-rank={host}", "--master-addr=10.77.0.1"
            self.launchers.append(self.run_on(host, *placing, f"--nproc={count}", *flags))
        return self.launchers

    def run_on(self, host, *flags):
        with open("/proc/thread-self/ns/net") as ours, open(f"/var/run/netns/{self._hosts[host]}") as theirs:
            enter_network(theirs)
            try:
                self._latest[host] = Command(*SHARDWISE, "run", *flags, *self._job, cwd=ROOT)
                return self._stack.enter_context(self._latest[host])
            finally:
                enter_network(ours)

    def await_pause(self, step, ranks, watching=-1):
        self.launchers[watching].wait_until(lambda: len(list(self.folder.glob(f"paused-{step}-*"))) == ranks)

    def go_on(self, step):
        (self.folder / f"go-{step}").touch()

    def listens(self, host, port):
        sockets = Path(f"/proc/{self._latest[host].process.pid}/net/tcp").read_text()
        return f":{port:04X} 00000000:0000 0A" in sockets

    def unplug(self, host):
        """At the switch, so that the host itself sees only silence."""
        ip("-n", self._switch, "link", "set", f"port{host}", "nomaster")

    def power_off(self, host):
        self.unplug(host)  # So that not even its kernel says goodbye.
        self.signal(host, signal.SIGKILL)

    def signal(self, host, number):
        for process in self.launchers[host].processes():
            process.send_signal(number)

    def assert_finished(self, hosts, survivors):
        codes = [self.launchers[host].finish().code for host in hosts]
        said = "".join(launcher.stderr for launcher in self.launchers)
        assert codes == [0] * len(hosts), said
        assert "from memory" in said and "from a checkpoint" not in said and "frame #" not in said, said
        assert_undisturbed(outcomes(self.folder), Recipe(), self.folder, survivors=list(map(str, survivors)))


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with ExitStack() as stack:
        try:
            made = Cluster(stack, tmp_path)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs the right to make network namespaces" if shutil.which("ip") else "needs iproute2")
        yield made


@slow
@pytest.mark.parametrize("lost", [0, 1, 2])
def test_any_host_may_lose_power(cluster, lost):
    cluster.start(ranks=(2, 1, 1), pauses=[3])
    cluster.await_pause(3, 4)
    cluster.power_off(lost)
    cluster.go_on(3)
    left = [host for host in range(3) if host != lost]
    cluster.assert_finished(left, [rank for rank, host in enumerate((0, 0, 1, 2)) if host in left])
    assert "(silent for 4 s)" in cluster.launchers[left[0]].stderr


@slow
@pytest.mark.parametrize(("first", "second", "last"), [(0, 1, 2), (1, 0, 2), (0, 2, 1)])
def test_two_hosts_are_lost_in_a_row(cluster, first, second, last):
    cluster.start(pauses=[2, 4])
    for step, ranks, host in ((2, 3, first), (4, 2, second)):
        cluster.await_pause(step, ranks, watching=last)
        cluster.power_off(host)
        cluster.go_on(step)
    cluster.assert_finished([last], [last])


@pytest.mark.parametrize("alone", [0, pytest.param(1, marks=slow), pytest.param(2, marks=slow)])
def test_a_partition_leaves_one_job(cluster, alone):
    """Both sides live, have a store and reach the folder."""
    cluster.start(pauses=[3], elastic={"timeout": 3})
    cluster.await_pause(3, 3)
    cluster.unplug(alone)
    cluster.go_on(3)
    others = [host for host in range(3) if host != alone]
    cluster.assert_finished(others, others)
    assert cluster.launchers[alone].finish().code == 1
    assert "the others have gone on without it" in cluster.launchers[alone].stderr
    assert steps(cluster.folder, alone) == [(index, 3) for index in range(4)]
    assert steps(cluster.folder, others[0])[4:] == [(3, 2), (4, 2), (5, 2)]


@slow
def test_host_0_freezes_and_when_it_wakes_its_respawned_rank_joins(cluster):
    cluster.start("--respawn", pauses=[2, 3], await_joiner=3, size=3)
    cluster.await_pause(2, 3)
    cluster.signal(0, signal.SIGSTOP)
    cluster.go_on(2)
    cluster.await_pause(3, 2)
    cluster.signal(0, signal.SIGCONT)
    cluster.go_on(3)
    cluster.assert_finished([0, 1, 2], [1, 2, "joiner"])
    assert steps(cluster.folder, 0) == [(index, 3) for index in range(3)] and steps(cluster.folder, 1)[-1] == (5, 3)


@pytest.mark.parametrize("by_way_of", [3, pytest.param(2, marks=slow)])
def test_host_0s_launcher_is_killed_and_a_new_host_joins_through_any_other(cluster, by_way_of):
    cluster.start(pauses=[2, 3], await_joiner=3, size=3, elastic={"timeout": 30})
    cluster.await_pause(2, 3)
    cluster.launchers[0].process.kill()
    cluster.go_on(2)
    cluster.await_pause(3, 2)
    cluster.launchers.append(cluster.run_on(0, "--join", "--nproc=1", f"--master-addr=10.77.0.{by_way_of}"))
    cluster.go_on(3)
    cluster.assert_finished([1, 2, 3], [1, 2, "joiner"])
    assert "rank 0 (its process ended)" in cluster.launchers[1].stderr
    assert "the job's store has moved to this host" in cluster.launchers[1].stderr


@slow
def test_a_launcher_that_freezes_alone_costs_no_rank(cluster):
    """The ranks need no store to train, so they find out as they are about to leave."""
    cluster.start(pauses=[2])
    cluster.await_pause(2, 3)
    cluster.launchers[0].process.send_signal(signal.SIGSTOP)
    cluster.go_on(2)
    cluster.launchers[1].wait_until(lambda: "has moved" in cluster.launchers[1].stderr)
    cluster.launchers[0].process.send_signal(signal.SIGCONT)
    assert [launcher.finish().code for launcher in cluster.launchers] == [0] * 3
    assert_undisturbed(outcomes(cluster.folder), Recipe(), cluster.folder, survivors=["0", "1", "2"])


@slow
def test_the_stores_launcher_outlives_its_own_ranks(cluster):
    cluster.start(ranks=(1, 1), kill=["0", 2])
    cluster.assert_finished([0, 1], [1])


def test_the_stores_host_is_lost_after_its_ranks(cluster):
    """As when a machine whose GPU has failed is restarted."""
    cluster.start(ranks=(1, 1), kill=["0", 1], pauses=[3])
    cluster.await_pause(3, 1)
    cluster.launchers[0].process.kill()
    cluster.go_on(3)
    cluster.assert_finished([1], [1])


def test_an_exception_on_the_stores_host_is_no_loss_of_that_host(cluster):
    """The other rank is in a long computation, so it does not look at the store."""
    cluster.start(ranks=(1, 1), pauses=[1], **{"raise": ["0", 1]})
    for launcher in cluster.launchers:
        assert launcher.finish(60).code == 1 and "0 failed: ValueError: no such column" in launcher.stderr
        assert "has moved" not in launcher.stderr


def test_launchers_that_have_lost_ranks_follow_the_store_and_exit_with_0(cluster):
    cluster.start(kill=["2", 1], pauses=[2, 4])
    cluster.await_pause(2, 2)
    cluster.launchers[0].process.kill()
    cluster.go_on(2)
    cluster.await_pause(4, 1)
    cluster.launchers[2].wait_until(lambda: cluster.listens(2, 29500))
    cluster.go_on(4)
    cluster.assert_finished([1, 2], [1])


@slow
def test_host_0_wakes_after_two_moves_and_its_respawned_rank_joins(cluster):
    cluster.start("--respawn", pauses=[1, 2, 3], await_joiner=3, size=2)
    cluster.await_pause(1, 3)
    cluster.signal(0, signal.SIGSTOP)
    cluster.go_on(1)
    cluster.await_pause(2, 2)
    cluster.launchers[1].process.kill()
    cluster.go_on(2)
    cluster.await_pause(3, 1)
    cluster.signal(0, signal.SIGCONT)
    cluster.go_on(3)
    cluster.assert_finished([0, 2], [2, "joiner"])


@slow
def test_a_host_that_has_joined_shows_the_way_too_and_refuses_the_first_command(cluster):
    cluster.start(ranks=(1, 1), pauses=[2, 3], await_joiner=3, size=2)
    cluster.await_pause(2, 2)
    cluster.launchers[0].process.kill()
    cluster.go_on(2)
    cluster.launchers[1].wait_until(lambda: "--rdzv-endpoint" in cluster.launchers[1].stderr)
    endpoint = re.search(r"--rdzv-endpoint (\S+)\.", cluster.launchers[1].stderr)[1]
    cluster.launchers.append(cluster.run_on(0, "--join", "--nproc=1", f"--rdzv-endpoint={endpoint}"))
    cluster.launchers[2].wait_until(lambda: cluster.listens(0, 29500))
    mistaken = cluster.run_on(2, "--nnodes=2", "--node-rank=1", "--master-addr=10.77.0.1").finish()
    assert mistaken.code == 1 and "has begun. To add ranks to it, use --join" in mistaken.stderr
    cluster.go_on(3)
    cluster.assert_finished([1, 2], [1, "joiner"])


@slow
def test_a_rank_that_was_dropped_is_not_blamed_once_the_store_is_gone(cluster):
    cluster.start(ranks=(1, 2), kill=["2", 1], pauses=[3], awaits_exit=["1"])
    cluster.await_pause(3, 2)
    cluster.go_on(3)
    cluster.launchers[1].wait_until(lambda: len(list(cluster.folder.glob("outcome-*"))) == 2)
    cluster.launchers[0].process.kill()
    cluster.launchers[0].finish()
    cluster.go_on("exit")
    assert cluster.launchers[1].finish().code == 0, cluster.launchers[1].stderr


@slow
def test_a_job_that_began_on_one_host_outlives_it(cluster):
    cluster.start("--master-port=29500", ranks=(1,), pauses=[4], await_joiner=1)
    cluster.launchers.append(cluster.run_on(1, "--join", "--nproc=1", "--master-addr=10.77.0.1"))
    cluster.await_pause(4, 2)
    cluster.launchers[0].process.kill()
    cluster.go_on(4)
    cluster.assert_finished([1], ["joiner"])


@pytest.mark.parametrize("before", ["exchange_members", pytest.param("in_run", marks=slow)])
def test_the_other_hosts_stay_together_if_host_0_goes_before_training(cluster, before):
    cluster.start(restarts_before=before)
    cluster.await_pause(before, 3)
    cluster.launchers[0].process.kill()
    cluster.launchers[0].finish()
    cluster.go_on(before)
    assert [launcher.finish().code for launcher in cluster.launchers[1:]] == [0, 0], cluster.launchers[1].stderr
    assert_undisturbed(outcomes(cluster.folder), Recipe(), cluster.folder, survivors=["1", "2"])
