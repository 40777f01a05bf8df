"""The thread that notices when this rank stands still, speaks for the job if no lower rank can, and answers `status`.

There is one for each process, so it outlasts a recovery. It never blocks the training loop, and a failure of its own
never ends the job.
"""

import asyncio
import atexit
import logging
import os
import socket
import threading
import time
import weakref
from collections.abc import Coroutine
from typing import Any

import torch.distributed as dist

from shardwise.comm import Channel, abort
from shardwise.comm.activity import activity, collectives_begun
from shardwise.comm.endpoint import Endpoint
from shardwise.comm.streams import is_transferring
from shardwise.diagnosis import local_socket, stacks
from shardwise.diagnosis.process import OwnFiles, resident_bytes
from shardwise.diagnosis.recorder import recorder
from shardwise.diagnosis.report import EXITED, Report
from shardwise.diagnosis.slow import Lag, slow_ranks
from shardwise.diagnosis.stuck import find_standstill
from shardwise.diagnosis.survey import Survey
from shardwise.errors import ShardwiseError
from shardwise.terminal import printable

_SWITCH, _SECONDS = "SHARDWISE_DIAGNOSIS", "SHARDWISE_DIAGNOSIS_SECONDS"
_LONGEST_TICK = 1.0
_ANSWER_SECONDS = 4.0
_LAST_WARNING_SECONDS = 45.0  # Before the timeout, at which NCCL's watchdog or a launcher ends the ranks.
_MOST_NAMED = 3
_logger = logging.getLogger("shardwise")


class _Watch:
    """What is known of the ranks of one host group."""

    def __init__(self, channel: Channel, survey: Survey | None, seconds: float) -> None:
        self.channel, self.survey, self.seconds = weakref.ref(channel), survey, seconds
        self.size, self.rank = channel.host_group.size, channel.host_group.ranks[channel.host_group.rank]
        self.has_all_ranks = dist.is_initialized() and self.size == dist.get_world_size()
        self.slow: list[Lag] = []
        self.named: set[int] = set()
        self.compared_at, self.compared = time.monotonic(), recorder.samples

    def is_comparison_due(self) -> bool:
        return self.compared is not recorder.samples and time.monotonic() - self.compared_at >= self.seconds

    @property
    def open_survey(self) -> Survey | None:
        """None for a rank that is alone, or between two groups."""
        if self.survey is not None and self.survey.endpoint.is_closed:
            self.survey = None  # It keeps the group's communicators alive.
        return self.survey


class Watcher:
    def __init__(self, watch: _Watch) -> None:
        self.watch = watch
        self._trainer = threading.get_ident()
        self._host, self._files, self._listener = socket.gethostname(), OwnFiles(), local_socket.listen()
        self._still, self._told, self._surveyed = 0.0, 0, 0.0
        self._signs: dict[str, object] = {}
        self._collectives, self._awaits_device = 0, False
        self._task: asyncio.Task[None] | None = None
        self._loop, self._is_stopping = asyncio.SelectorEventLoop(), False
        self._woken = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="shardwise-diagnosis", daemon=True)
        self._thread.start()

    def follow(self, watch: _Watch) -> None:
        self.watch, self._trainer = watch, threading.get_ident()
        activity.moves += 1

    def stop(self) -> None:
        """Python must not end while this thread is within torch."""
        self._is_stopping = True
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._woken.set)
            self._thread.join(_ANSWER_SECONDS)

    def disown(self) -> None:
        """In a forked child, which must not keep the rank's socket open after the rank has gone."""
        self._files.disown()
        if self._listener is not None:
            self._listener.close()

    def report(self, with_stack: bool) -> Report:
        """From any thread. It calls nothing of torch's, which might wait for a device."""
        report = self._brief()
        report.host_bytes, report.samples = resident_bytes(report.pid), list(map(list, recorder.samples))
        report.stack = self._files.stack(self._trainer) if with_stack else []
        return report

    def _brief(self) -> Report:
        watch = self.watch
        channel, survey = watch.channel(), watch.survey
        return Report(
            watch.rank,
            self._host,
            os.getpid(),
            step=recorder.step,
            phase=EXITED if survey and survey.endpoint.is_exiting else recorder.phase,
            still=self._still if self._signs.get("moves") == activity.moves else 0.0,
            waiting=activity.waiting,
            operations=getattr(channel, "operations_run", 0),
            collectives=self._collectives * watch.has_all_ranks,
            awaits_device=self._awaits_device,
            device_bytes=recorder.device_bytes,
            told=self._told,
        )

    # On the thread.

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._keep_watch())

    async def _keep_watch(self) -> None:
        server = self._listener and await local_socket.serve(self._listener, self._job, self._reports)
        while not self._is_stopping:
            tick, began = min(_LONGEST_TICK, self.watch.seconds / 20), time.monotonic()
            timer = self._loop.call_later(tick, self._woken.set)
            await self._woken.wait()
            timer.cancel()
            self._woken.clear()
            if recorder.is_on and not self._is_stopping:
                # While this process was stopped, or its host asleep, it waited for nobody.
                await _logging_failure(self._tick(self.watch, min(time.monotonic() - began, 2 * _LONGEST_TICK)))
        if server:
            server.close()

    async def _tick(self, watch: _Watch, elapsed: float) -> None:
        survey = watch.open_survey
        if self._has_moved(watch, survey):
            self._still, self._told, self._surveyed, self._awaits_device = 0.0, 0, 0.0, False
        else:
            self._still += elapsed
        self._files.note(self._brief(), self._trainer)
        if survey is None or abort.aborted.is_set():
            return
        timeout = survey.endpoint.group.timeout
        last_call = timeout - min(timeout / 4, _LAST_WARNING_SECONDS)
        if self._still >= min(watch.seconds, last_call) / 2:
            self._awaits_device = is_transferring()
        if self._task and not self._task.done():
            return
        if self._is_survey_due(watch.seconds, last_call):
            self._surveyed = self._still
            self._task = asyncio.create_task(_logging_failure(self._name_stuck(watch, survey, last_call)))
        elif survey.endpoint.group.rank == 0 and watch.is_comparison_due():
            watch.compared_at, watch.compared = time.monotonic(), recorder.samples
            self._task = asyncio.create_task(_logging_failure(self._name_slow(watch, survey)))

    def _has_moved(self, watch: _Watch, survey: Survey | None) -> bool:
        """The dearer signs are looked at only when the cheaper ones show nothing, so never while steps are taken."""
        if self._differs("moves", activity.moves) | self._differs("read", survey and survey.endpoint.chunks_read):
            self._signs.pop("model", None)
            return True
        if survey is None or abort.aborted.is_set():
            return False
        self._collectives, in_all_groups = collectives_begun()
        if self._differs("collectives", in_all_groups):
            return True
        if activity.waiting or self._still < watch.seconds / 8:
            return False
        # A model that is not sharded tells nobody that it runs.
        place, is_first = stacks.place_in_model(self._files.stack(self._trainer)), "model" not in self._signs
        return self._differs("model", place) and not is_first

    def _differs(self, sign: str, value: object) -> bool:
        before, self._signs[sign] = self._signs.get(sign), value
        return before != value

    def _is_survey_due(self, seconds: float, last_call: float) -> bool:
        if self._told == 2 or last_call < 5 * min(_LONGEST_TICK, seconds / 20):
            return False
        # A little late, so that the ranks that began to wait just after this one have waited long enough too.
        due = last_call if self._told else min(seconds, last_call)
        if any(self._surveyed < 1.05 * limit <= self._still for limit in (due, last_call)):
            return True
        return self._still >= 1.05 * due and self._still - self._surveyed >= min(seconds, last_call) / 6

    async def _name_stuck(self, watch: _Watch, survey: Survey, last_call: float) -> None:
        began = self._still
        if not await survey.leads():
            return
        reports = await survey.take(with_stacks=True)
        if self._still < began or self._signs["moves"] != activity.moves or abort.aborted.is_set():
            return  # The job has gone on meanwhile.
        if survey.endpoint.is_closed or not (found := find_standstill(reports, min(watch.seconds, last_call))):
            return
        self._told = max(each.told for each in reports)
        if not self._told and found.seconds >= watch.seconds and not found.is_expected:
            self._told = 1
            _say(found.warning())
        if self._told < 2 and found.seconds >= last_call:
            self._told = 2
            _say(found.last_warning(survey.endpoint.group.timeout))

    async def _name_slow(self, watch: _Watch, survey: Survey) -> None:
        slow = slow_ranks(await survey.take(with_stacks=False))
        for lag in slow[:_MOST_NAMED]:
            if lag.report.rank not in watch.named:
                watch.named.add(lag.report.rank)
                _say(str(lag))
        watch.slow = slow

    def _job(self) -> str:
        survey = self.watch.open_survey
        host, pid = (survey.endpoint.peers[0].host, survey.endpoint.peers[0].pid) if survey else ("", os.getpid())
        return f"{host}/{pid}"

    async def _reports(self, with_stacks: bool) -> list[Report]:
        survey = self.watch.open_survey
        return await survey.take(with_stacks=with_stacks) if survey else [self.report(with_stacks)]


async def _logging_failure(work: Coroutine[Any, Any, None]) -> None:
    try:
        await work
    except Exception:  # As when the loop drops its process group just as this thread looks at it.
        _logger.debug("The diagnosis failed.", exc_info=True)


def _say(message: str) -> None:
    _logger.warning("%s", printable(f"shardwise: {message}"))


_watcher: Watcher | None = None


def is_enabled() -> bool:
    return os.environ.get(_SWITCH, "1") != "0"


def watch(channel: Channel) -> None:
    """Local, as the ranks of a host group make their first call. Of several groups, the largest is watched."""
    global _watcher
    recorder.is_on = is_enabled()
    seconds, endpoint = _seconds(), channel.host_group.shared.get(Endpoint)
    survey = endpoint and Survey(endpoint, _own_report, _ANSWER_SECONDS)
    if not recorder.is_on:
        recorder.restart()
    elif _watcher is None:
        recorder.restart()
        _watcher = Watcher(_Watch(channel, survey, seconds))
    elif not _watcher.watch.open_survey or channel.host_group.size > _watcher.watch.size:
        recorder.restart()
        _watcher.follow(_Watch(channel, survey, seconds))


def slowest_rank() -> int | None:
    """On the first rank, the global rank that was steadily slowest when the ranks were last compared, if any was."""
    slow = _watcher.watch.slow if _watcher else []
    return slow[0].report.rank if slow else None


def _own_report(with_stack: bool) -> Report:
    if _watcher is None:  # It is about to start, or this rank has none. It then counts as one that is not in the way.
        return Report(int(os.environ.get("RANK", 0)), socket.gethostname(), os.getpid(), phase=EXITED)
    return _watcher.report(with_stack)


def _seconds() -> float:
    text = os.environ.get(_SECONDS, "60")
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0.0
    if not 0.1 <= seconds < 1e9:
        raise ShardwiseError(f"{_SECONDS} is a number of seconds, 0.1 or more, not {text!r}.")
    return seconds


def _stop() -> None:
    if _watcher is not None:
        _watcher.stop()


def _disown() -> None:
    global _watcher
    if _watcher is not None:
        _watcher.disown()
        _inherited.append(_watcher)
    _watcher, recorder.is_on = None, False
    recorder.step, recorder.phase = 0, "setup"


_inherited: list[Watcher] = []
"""Never freed, as closing a loop would unregister the parent's sockets from the selector that they share."""
atexit.register(_stop)
os.register_at_fork(after_in_child=_disown)
