"""Elastic jobs of real processes, which kill or freeze themselves at chosen moments. The test holds the stores."""

import logging
import os
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps

import pytest
import torch

import shardwise as sw
from shardwise.launch.rendezvous import ADDRESS_VARIABLE, STANDBY_VARIABLE, open_store
from tests.elastic.training import elastic_run, plain_run
from tests.support import processes
from tests.support.forkserver import PRELOAD

DEADLINE = 180

# Moments inside the library, as (module, attribute): a fault strikes when that is called.
_INSIDE = {
    "gradients sent": ("shardwise.comm.regrouping", "synchronize_device"),
    "exchange": ("shardwise.engine.model.per_tensor.exchange", "_send_results"),
    "committed": ("shardwise.elastic.stepper", "make_update"),
    "save": ("shardwise.checkpoint.formats.native.writer", "_write_ranges"),
    "publishing": ("shardwise.checkpoint.live.step_folders", "DiskSteps.publish"),
    "awaiting a quorum": ("shardwise.elastic.membership.quorum", "Membership.await_quorum"),
    "quorum formed": ("shardwise.comm.regrouping", "destroy_groups"),
    "connecting the default group": ("shardwise.comm.regrouping", "warm_up_p2p"),
    "connecting a communicator": ("shardwise.comm.communicators", "NcclCommunicator.__init__"),
    "regrouped": ("shardwise.elastic.protocol", "relayout"),
    "checking memory": ("shardwise.elastic.state.resharding", "require_memory"),
    "resharding": ("shardwise.elastic.state.resharding", "ShardLoader._install"),
    "resharded": ("shardwise.elastic.state.resharding", "ShardLoader.finish"),
    "copying": ("shardwise.elastic.state.recovery_point", "transfer"),
    "any wait": ("shardwise.comm.host_group", "HostGroup.wait"),
}


@dataclass(frozen=True)
class Fault:
    """Process `who` does `action` the `nth` time that it comes to `moment` in step `step` or later."""

    who: int
    step: int
    moment: str
    action: signal.Signals | Exception | Callable = signal.SIGKILL
    nth: int = 1
    with_host: bool = False
    """The signal goes to all processes of its host, and to the host's store. The job needs `standbys`."""


class _Saboteur:
    def __init__(self, who, faults, joins, folder):
        self._faults = {number: fault for number, fault in enumerate(faults) if fault.who == who}
        self._seen = dict.fromkeys(self._faults, 0)
        self._joins, self._folder, self._index = joins, folder, -1
        for moment in {fault.moment for fault in self._faults.values()} & _INSIDE.keys():
            self._intercept(moment, *_INSIDE[moment])

    def _intercept(self, moment, module, path):
        owner, (*classes, name) = __import__(module, fromlist=["_"]), path.split(".")
        owner = getattr(owner, classes[0]) if classes else owner
        original = getattr(owner, name)

        @wraps(original)
        def intercepted(*args, **kwargs):
            if moment != "gradients sent" or "commit" in args[1]:
                self.at(moment, None)
            return original(*args, **kwargs)

        setattr(owner, name, intercepted)

    def at(self, moment, step):
        self._index = self._index if step is None else step.index
        for number, fault in self._faults.items():
            if moment == fault.moment and self._index >= fault.step:
                self._seen[number] += 1
                if self._seen[number] == fault.nth:
                    (self._folder / f"fired-{number}").touch()
                    if isinstance(fault.action, Exception):
                        raise fault.action
                    for pid in self._host_pids() if fault.with_host else ():
                        with suppress(ProcessLookupError):
                            os.kill(pid, fault.action)
                    fault.action() if callable(fault.action) else os.kill(os.getpid(), fault.action)
        if moment == "after_step" and self._index in self._joins:
            self._await_joiners(sum(index <= self._index for index in self._joins))

    def _host_pids(self):
        pids = (self._folder / f"host-{os.environ['GROUP_RANK']}").read_text().split()
        return set(map(int, pids)) - {os.getpid()}

    def _await_joiners(self, count):
        from shardwise.elastic.membership import quorum

        (self._folder / f"join-{self._index}").touch()
        members = quorum._current[1]
        if members._stores.address != os.environ[ADDRESS_VARIABLE]:  # A store that has moved counts anew.
            count = members.admitted + self._joins.count(self._index)
        deadline = time.monotonic() + (5 if STANDBY_VARIABLE in os.environ else DEADLINE)
        while members.watchdog.joiners < count and time.monotonic() < deadline:
            time.sleep(0.005)


def _serve_store(descriptor):
    store = open_store()
    os.write(descriptor, b"%d" % store.port)
    signal.pause()


def start_store(preload=PRELOAD):
    """A process with a store in it, and that store's port."""
    reading, writing = os.pipe()
    process = processes.start(_serve_store, writing, preload=preload, pass_fds=[writing])
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:
        return process, int(pipe.read(16))


def _rank(who, recipe, faults, joins, folder, waits_for):
    torch.set_num_threads(1)
    logging.getLogger("shardwise").addHandler(logging.FileHandler(folder / "log"))
    while waits_for is not None and not (folder / f"join-{waits_for}").exists():
        time.sleep(0.005)
    try:
        getattr(recipe, "start", lambda folder: None)(folder)
        sw.init()
        saboteur = _Saboteur(who, faults, joins, folder)
        outcome = getattr(type(recipe), "run", elastic_run)(recipe, folder, saboteur.at)
    except Exception as error:
        outcome = {"error": error, "traceback": traceback.format_exc()}
    torch.save(outcome, folder / f"outcome-{who}.draft")
    (folder / f"outcome-{who}.draft").rename(folder / f"outcome-{who}")


class Job:
    """`size` ranks, and a joiner for each step in `joins`, which asks to join just after that step.

    `recipe` is a `Recipe`, or a program of the test's own: it has `run(folder, at)`, and may have `start(folder)`.
    """

    def __init__(
        self, folder, size, recipe, faults=(), joins=(), hosts=None, timeout=60, preload=PRELOAD, standbys=False
    ):
        """With `standbys`, each of `hosts` has a store in a process of its own, as its launcher would be."""
        self.folder, self.recipe, self.faults = folder, recipe, faults
        self._hosts, self.launchers = hosts, {}
        ports = {host: self._start_store(host, preload) for host in dict.fromkeys(hosts)} if standbys else {}
        self.store = None if standbys else open_store()
        port = ports[hosts[0]] if standbys else self.store.port
        self._own_stores = [open_store() for _ in joins]
        for stale in (*folder.glob("outcome-*"), *folder.glob("fired-*")):
            stale.unlink()
        self.processes = []
        for who, waits_for in enumerate([None] * size + sorted(joins)):
            is_joiner = waits_for is not None
            environment = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(self._own_stores[who - size].port if is_joiner else port),
                "RANK": "0" if is_joiner else str(who),
                "WORLD_SIZE": "1" if is_joiner else str(size),
                "GROUP_RANK": str(hosts[who] if hosts else 0),
                "TORCHELASTIC_USE_AGENT_STORE": "True",
                "SHARDWISE_JOIN": str(int(is_joiner)),
                "SHARDWISE_TIMEOUT": str(timeout),
                ADDRESS_VARIABLE: f"127.0.0.1:{port}",
                **({STANDBY_VARIABLE: f"127.0.0.1:{ports[hosts[who]]}"} if standbys else {}),
            }
            arguments = who, recipe, faults, joins, folder, waits_for
            self.processes.append(processes.start(_rank, *arguments, preload=preload, variables=environment))
        for host in self.launchers:
            (folder / f"host-{host}").write_text(" ".join(str(process.pid) for process in self._on(host)))

    def _start_store(self, host, preload):
        self.launchers[host], port = start_store(preload)
        return port

    def _on(self, host):
        ranks = [process for who, process in enumerate(self.processes) if self._hosts[who] == host]
        return [self.launchers[host], *ranks]

    def struck_by(self, fault):
        return (
            {who for who, host in enumerate(self._hosts) if host == self._hosts[fault.who]}
            if fault.with_host
            else {fault.who}
        )

    def wake_host(self, host):
        for process in self._on(host):
            process.send_signal(signal.SIGCONT)
        return [process.wait(DEADLINE) for process in self._on(host)[1:]]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        processes.kill([*self.processes, *self.launchers.values()])

    def wake(self, who):
        os.kill(self.processes[who].pid, signal.SIGCONT)
        self.processes[who].wait(DEADLINE)

    def wait_for_fault(self, number):
        deadline = time.monotonic() + DEADLINE
        while not self.has_fired(number):
            assert time.monotonic() < deadline, self.outcomes()
            time.sleep(0.005)

    def has_fired(self, number):
        return (self.folder / f"fired-{number}").exists()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def finish(self):
        """The outcomes of the processes that came to an end by themselves."""
        deadline = time.monotonic() + DEADLINE
        while running := [
            each for who, each in enumerate(self.processes) if each.poll() is None and not self._is_frozen(who)
        ]:
            if time.monotonic() > deadline:
                pytest.fail(f"{len(running)} ranks missed the deadline:\n{self.log}")
            time.sleep(0.01)
        return self.outcomes()

    def _is_frozen(self, who):
        fired = (fault for number, fault in enumerate(self.faults) if self.has_fired(number))
        return any(fault.action == signal.SIGSTOP and who in self.struck_by(fault) for fault in fired)

    def outcomes(self):
        paths = {who: self.folder / f"outcome-{who}" for who in range(len(self.processes))}
        # The test's own files, which hold exceptions and results.
        return {who: torch.load(path, weights_only=False) for who, path in paths.items() if path.exists()}


def run_job(folder, size, recipe, faults=(), **options):
    """Run it, and check that every fault fired."""
    with Job(folder, size, recipe, faults, **options) as job:
        outcomes = job.finish()
        assert all(map(job.has_fired, range(len(faults)))), [each.get("traceback") for each in outcomes.values()]
        assert "drifted" not in job.log
        return outcomes


def assert_undisturbed(outcomes, recipe, folder, *, survivors=None):
    """Every rank that is left has the weights and the average of one plain process that had no fault."""
    for outcome in outcomes.values():
        assert "error" not in outcome, outcome["traceback"]
    assert outcomes and (survivors is None or sorted(outcomes) == list(survivors))
    (folder / "plain").mkdir(exist_ok=True)
    weights, average = plain_run(recipe, folder / "plain")
    for outcome in outcomes.values():
        assert (outcome["result"].step, outcome["result"].reason) == (recipe.steps, "finished")
        torch.testing.assert_close(outcome["weights"], dict(weights))
        torch.testing.assert_close(outcome["average"], dict(average))
