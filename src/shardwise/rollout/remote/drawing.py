"""Completions from the servers: a request for each, sent again elsewhere if it fails or its version is too old."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError

from shardwise.errors import ShardwiseError
from shardwise.rollout.protocol import Completion, Sampling
from shardwise.rollout.remote.fleet import Fleet
from shardwise.rollout.remote.server import Server, ServerError
from shardwise.rollout.requests import check_answer

_TRIES = 5
"""For one completion, beside one for each server. A request that brings a server down must not do so for ever."""


class Pending:
    """Completions that the servers are drawing."""

    def __init__(
        self,
        fleet: Fleet,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        version: int,
        oldest: Callable[[], int],
        rank: int,
    ) -> None:
        """They are drawn by `version` or a later one. `oldest` tells which version is still allowed."""
        self._fleet, self._prompts, self._sampling, self._oldest, self._rank = fleet, prompts, sampling, oldest, rank
        if (longest := max(map(len, prompts), default=0)) >= (positions := fleet.facts["positions"]):
            raise ShardwiseError(
                f"A prompt has {longest} tokens, and the servers' --max-model-len is {positions}. Cut the prompt, or "
                "raise that."
            )
        self._completions: dict[int, Completion] = {}
        self._drawing = fleet.start(self._draw(range(len(prompts) * sampling.n), version))

    def done(self) -> bool:
        return self._drawing.done()

    def cancel(self) -> None:
        """The servers stop drawing them."""
        self._drawing.cancel()

    def result(self) -> list[Completion]:
        """Wait for them. Any that is older by now than `max_staleness` allows is drawn again, from its seed."""
        if not self.done():
            self._fleet.require_open()
        try:
            self._drawing.result()
        except CancelledError:
            raise ShardwiseError("These completions were cancelled, or their Rollout was closed.") from None
        finally:
            self.cancel()
        oldest = self._oldest()
        if stale := [row for row, each in self._completions.items() if each.version < oldest]:
            self._fleet.run(self._draw(stale, oldest))
        completions = [self._completions[row] for row in sorted(self._completions)]
        check_answer(completions, len(self._prompts), self._sampling.n)
        return completions

    async def _draw(self, rows: Sequence[int], version: int) -> None:
        tasks = [asyncio.create_task(self._draw_one(row, version)) for row in rows]
        self._fleet.requests += 1
        try:
            await asyncio.gather(*tasks)
        finally:
            self._fleet.requests -= 1
            for task in tasks:
                task.cancel()

    async def _draw_one(self, row: int, version: int) -> None:
        fleet, prompt = self._fleet, self._prompts[row // self._sampling.n]
        most = min(self._sampling.max_new_tokens, fleet.facts["positions"] - len(prompt))
        failures: Counter[Server] = Counter()
        async with fleet.slots:
            for attempt in range(tries := _TRIES + len(fleet.servers)):
                version = max(version, self._oldest())
                server = self._choose(await fleet.usable(version), failures)
                server.load += 1
                try:
                    completion, label = await server.watched(server.complete(prompt, self._sampling, row, most))
                    if fleet.is_fresh(label, version):
                        self._completions[row] = completion
                        return
                    problem = "answered from other weights. Is another trainer using it?"
                except ServerError as error:
                    problem = str(error)
                    fleet.report_failed_completion(server, error)
                finally:
                    server.load -= 1
                failures[server] += 1
                server.label = None  # Until its watcher has asked again.
                fleet.nudge(server)
                await asyncio.sleep(0.05 * 2**attempt if attempt < _TRIES else 1.0)
        raise ShardwiseError(f"A completion has failed {tries} times. The last time, {server.url} {problem}")

    def _choose(self, servers: list[Server], failures: Counter[Server]) -> Server:
        """The least busy of those that have failed this completion least: one that fails at once is never busy.

        A prompt's completions go to one server, which then reads the prompt once.
        """
        turn = self._rank % len(servers)  # Ranks do not know one another's load, so each begins elsewhere.
        return min(servers[turn:] + servers[:turn], key=lambda each: (failures[each], each.load // self._sampling.n))
