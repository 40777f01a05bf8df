"""Asking every rank for its report, through the ranks' endpoints. It takes a request or two for each rank."""

import asyncio
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from shardwise.comm.connection import Connection
from shardwise.comm.endpoint import Endpoint
from shardwise.diagnosis.process import examine
from shardwise.diagnosis.report import SILENT, Report

_MOST_CONNECTIONS = 256
_MOST_WITNESSES = 2


class Survey:
    """Its ranks count within the endpoint's group, but a report's is global. It may run on any event loop."""

    def __init__(self, endpoint: Endpoint, report: Callable[[bool], Report], patience: float) -> None:
        self.endpoint, self._report, self._patience = endpoint, report, patience
        self._ranks, self._rank = endpoint.group.ranks, endpoint.group.rank
        endpoint.answer("report", self._answer_report)
        endpoint.answer("examine", self._answer_examine)
        endpoint.answer("is watching", self._answer_is_watching)

    async def leads(self) -> bool:
        """Whether no lower rank answers. Each rank asks three, and only one that hears from none of them asks all."""
        near = {self._rank - 1, self._rank // 2, 0} if self._rank else set()
        for ranks in (near, set(range(self._rank)) - near):
            if any(await _some_at_a_time(self._ask(rank, "is watching") for rank in ranks)):
                return False
        return True

    async def take(self, *, with_stacks: bool) -> list[Report]:
        peers = self.endpoint.peers
        answers = await _some_at_a_time(self._ask(rank, "report", with_stacks) for rank in range(len(peers)))
        witnesses: dict[str, list[int]] = {}
        for rank, answer in enumerate(answers):
            if answer and peers[rank].processes:
                witnesses.setdefault(peers[rank].processes, []).append(rank)
        silent = [rank for rank, answer in enumerate(answers) if not answer]
        found = await _some_at_a_time(
            self._ask_about(rank, witnesses.get(peers[rank].processes, []), with_stacks) for rank in silent
        )
        for rank, answer in zip(silent, found, strict=True):
            answers[rank] = answer
        return [Report(**answer) for answer in answers]

    async def _ask_about(self, rank: int, witnesses: list[int], with_stacks: bool) -> dict[str, Any]:
        for witness in witnesses[:_MOST_WITNESSES]:
            if answer := await self._ask(witness, "examine", rank, patience=self._patience + 3):
                return answer
        return await self._ask(rank, "report", with_stacks) or vars(self._silent(rank))

    def _silent(self, rank: int) -> Report:
        peer = self.endpoint.peers[rank]
        return Report(self._ranks[rank], peer.host, peer.pid, SILENT)

    async def _ask(self, rank: int, name: str, *arguments: Any, patience: float = 0.0) -> Any:
        """None if that rank does not answer."""
        with suppress(OSError):
            async with (
                asyncio.timeout(patience or self._patience),
                self.endpoint.request(rank, name, *arguments) as connection,
            ):
                return json.loads(await connection.receive(int.from_bytes(await connection.receive(4))))
        return None

    async def _answer_report(self, connection: Connection, with_stack: bool) -> None:
        await _send(connection, vars(self._report(with_stack)))

    async def _answer_examine(self, connection: Connection, rank: int) -> None:
        await _send(connection, vars(await examine(self._silent(rank))))

    async def _answer_is_watching(self, connection: Connection) -> None:
        await _send(connection, not self.endpoint.is_exiting)


async def _send(connection: Connection, value: Any) -> None:
    body = json.dumps(value).encode()
    await connection.send(len(body).to_bytes(4) + body)


async def _some_at_a_time(calls: Iterable[Any]) -> list[Any]:
    """`calls` is lazy, so that none is made before its turn."""
    results: dict[int, Any] = {}
    numbered = enumerate(calls)

    async def work() -> None:
        for number, call in numbered:
            results[number] = await call

    await asyncio.gather(*(work() for _ in range(_MOST_CONNECTIONS)))
    return [results[number] for number in range(len(results))]
