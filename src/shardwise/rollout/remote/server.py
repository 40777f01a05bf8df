"""One vLLM server as a client sees it: its routes, and what was last heard from it."""

import asyncio
import json
import math
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

import aiohttp

from shardwise.errors import ShardwiseError
from shardwise.rollout.protocol import Completion, Sampling
from shardwise.rollout.server import SWAP_HEADER
from shardwise.rollout.updates.manifest import FORMAT, Label
from shardwise.terminal import printable

T = TypeVar("T")

_START = "Start it with `python -m shardwise.rollout.server MODEL`"
_NO_LOGPROB = -9999.0  # What vLLM sends for one that is not finite.


class ServerError(ShardwiseError):
    """The server has failed, perhaps only for now. The message goes after its URL."""


class UnfitError(ServerError):
    """Asking again will not help until someone has restarted the server."""


class DamagedUpdateError(UnfitError):
    """The server could not read the published files as they were written."""


class Server:
    """It is used on one event loop only."""

    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self.url, self._session = url, session
        self.label: Label | None = None
        """Of its weights. None if they are not a trainer's, or if it is not known to answer."""
        self.problem: ServerError | None = None
        self.is_draining = False
        """Whether a swap is waiting for running requests to end."""
        self.paused_seconds: float | None = None
        self.load = 0
        self._calls: set[asyncio.Task[Any]] = set()

    async def read_label(self) -> Label | None:
        reply, headers = await self._request("/weight_info")
        if SWAP_HEADER not in headers:
            raise UnfitError(f"lacks Shardwise's middleware. {_START}.")
        self.is_draining = headers[SWAP_HEADER] == "waiting"
        return Label.parse(str(reply["weight_version"]))

    async def describe(self) -> dict[str, Any]:
        facts = (await self._on_workers("shardwise_describe"))[0]
        if facts["format"] != FORMAT or not facts["has_engine"]:
            raise UnfitError(f"has another version of Shardwise, or another weight-transfer engine. {_START}.")
        if facts["logprobs"] != "raw_logprobs":
            raise UnfitError("must report the model's own log-probabilities. Start it without --logprobs-mode.")
        if facts["replicas"] > 1:
            raise UnfitError("is data parallel. Start a server for each replica, and pass all of their URLs.")
        return facts

    async def update(self, folder: str, chain: Sequence[Sequence[Any]]) -> None:
        """Have it fetch the last version of `chain`, and then swap that in."""
        label, pause = chain[-1][0], 0.005
        await self._request("/init_weight_transfer_engine", {"init_info": {"folder": folder, "chain": chain}})
        while True:
            progress = await self._on_workers("shardwise_progress")
            if all(each["is_done"] for each in progress):
                break
            await asyncio.sleep(pause := min(1.3 * pause, 0.5))
        for each in progress:
            if each["label"] == label and each["error"]:
                kind = DamagedUpdateError if each["is_damage"] else UnfitError
                raise kind(f"refused the update, and keeps its weights: {printable(each['error'])}")
        reply, _ = await self._request("/update_weights", {"update_info": {"label": label}})
        self.label, self.paused_seconds = Label.parse(label), reply["paused_seconds"]

    async def complete(
        self, prompt: list[int], sampling: Sampling, row: int, most: int
    ) -> tuple[Completion, Label | None]:
        """The completion for this row of the result, and the version that drew all of it, if one of a trainer's did."""
        options = {
            "max_tokens": most,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or 0,
            "stop_token_ids": sampling.stop_token_ids,
            "ignore_eos": True,
            "seed": sampling.seed_of(row),
            "logprobs": 0,
            "detokenize": False,
        }
        reply, _ = await self._request("/inference/v1/generate", {"token_ids": prompt, "sampling_params": options})
        (choice,) = reply["choices"]
        if choice["finish_reason"] not in ("stop", "length"):
            raise ServerError(f"ended a completion with {choice['finish_reason']!r}.")
        spans = choice["weight_versions"] or []
        label = Label.parse(spans[0]["version"]) if len(spans) == 1 else None
        logprobs = [
            -math.inf if (value := each["logprob"]) <= _NO_LOGPROB else value for each in choice["logprobs"]["content"]
        ]
        version = label.version if label else 0
        return Completion(choice["token_ids"], logprobs, row // sampling.n, choice["finish_reason"], version), label

    async def watched(self, call: Coroutine[Any, Any, T]) -> T:
        """Run `call` until it ends or `drop` is called. A completion may take any time, so it has no timeout."""
        self._calls.add(task := asyncio.ensure_future(call))
        try:
            await asyncio.wait([task])
        finally:
            self._calls.discard(task)
            task.cancel()
        if task.cancelled():
            raise ServerError(str(self.problem))
        return task.result()

    def drop(self, problem: ServerError) -> None:
        self.label, self.problem, self.is_draining = None, problem, False
        for task in self._calls:
            task.cancel()

    async def _on_workers(self, method: str) -> list[dict[str, Any]]:
        return (await self._request("/collective_rpc", {"method": method}))[0]["results"]

    async def _request(self, route: str, body: Any = None) -> tuple[Any, Any]:
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(method, self.url + route, json=body, allow_redirects=False) as reply:
                text = await reply.text(errors="replace")
        except aiohttp.ClientError as error:
            raise ServerError(f"does not answer ({printable(str(error) or repr(error))}).") from None
        if reply.status == 200:
            try:
                return json.loads(text), reply.headers
            except ValueError:
                raise UnfitError(f"answers {route} as no vLLM server does. {_START}.") from None
        said = f"{reply.status} to {route}: {printable(' '.join(text.split())[:400])}"
        if reply.status == 401:
            raise UnfitError("refuses the API key. Set VLLM_API_KEY to the key that the server has.")
        if reply.status in (403, 404, 405) or 300 <= reply.status < 400:
            raise UnfitError(f"answered {said}. {_START}.")
        if reply.status in (400, 422) and route.endswith("/generate"):
            raise ShardwiseError(f"{self.url} answered {said}")
        raise ServerError(f"answered {said}")
