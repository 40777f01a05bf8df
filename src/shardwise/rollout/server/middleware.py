"""In the server's front end: each swap is one step that outlives its caller, and the API key guards every route."""

import asyncio
import time
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from vllm import envs
from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest
from vllm.entrypoints.serve.middleware.authenticate import GUARDED_PREFIX, AuthenticationMiddleware
from vllm.logger import init_logger

from shardwise.rollout.server import SWAP_HEADER

log = init_logger("vllm.shardwise")

_OPEN_ROUTES = ("/health", "/ping", "/metrics", "/version")
_GENERATING_ROUTES = (*GUARDED_PREFIX, "/invocations")
_TORN = "torn"
_PAUSED = "This server is paused or asleep. Post to its /resume or /wake_up."


class AtomicUpdates:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._updating = asyncio.Lock()
        """Held by a swap, and to begin a fetch, which would change the mirror under a swap."""
        self._admitting, self._idle = asyncio.Event(), asyncio.Event()
        self._admitting.set()
        self._idle.set()
        self._running = 0
        self._is_swapping = self._is_torn = False
        self._swaps: set[asyncio.Task[JSONResponse]] = set()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or scope["method"] == "OPTIONS" or path in _OPEN_ROUTES:
            await self._app(scope, receive, send)
        elif not self._is_authorized(request := Request(scope, receive)):
            await _error(401, "Unauthorized")(scope, receive, send)
        elif path == "/update_weights":
            # A task of its own, which nothing cancels if the caller dies.
            self._swaps.add(
                swap := asyncio.create_task(self._swap(request.app.state.engine_client, await request.json()))
            )
            swap.add_done_callback(self._swaps.discard)
            await (await asyncio.shield(swap))(scope, receive, send)
        elif path == "/init_weight_transfer_engine":
            async with self._updating:
                await self._app(scope, receive, send)
        elif path == "/sleep":
            async with self._updating:  # Sleep may drop the weights, so the trainer is to send them again.
                await request.app.state.engine_client.update_weight_version(_TORN)
                await self._app(scope, receive, send)
        elif path == "/weight_info" and await self._is_paused_by_others(request.app.state.engine_client):
            await _error(503, _PAUSED)(scope, receive, send)
        elif scope["method"] == "POST" and path.startswith(_GENERATING_ROUTES):
            await self._generate(scope, receive, send)
        else:
            await self._app(scope, receive, self._reporting(send))

    def _is_authorized(self, request: Request) -> bool:
        keys = [key for key in request.app.state.args.api_key or [envs.VLLM_API_KEY] if key]
        return not keys or AuthenticationMiddleware(self._app, keys).verify_token(request.headers)

    async def _is_paused_by_others(self, engine: Any) -> bool:
        """vLLM then accepts requests, and never runs them."""
        return not self._is_swapping and await engine.is_sleeping() and not self._is_swapping

    def _reporting(self, send: Any) -> Any:
        async def send_with_header(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start":
                state = b"waiting" if self._running and not self._admitting.is_set() else b"none"
                message["headers"] = [*message["headers"], (SWAP_HEADER.encode(), state)]
            await send(message)

        return send_with_header

    async def _generate(self, scope: Any, receive: Any, send: Any) -> None:
        """vLLM's own pause would let a request that it has preempted go on under the new weights."""
        while not self._admitting.is_set():
            await self._admitting.wait()
        if self._is_torn:
            await _error(503, "A swap of the weights failed. The next update mends that.")(scope, receive, send)
            return
        self._running += 1
        self._idle.clear()
        try:
            await self._app(scope, receive, send)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def _swap(self, engine: Any, body: Any) -> JSONResponse:
        async with self._updating:
            label = body["update_info"]["label"]
            progress = await engine.collective_rpc("shardwise_progress")
            if any(each["label"] != label or not each["is_done"] or each["error"] for each in progress):
                return _error(409, "That version has not been fetched. Is another trainer using this server?")
            if await engine.is_sleeping():
                return _error(503, _PAUSED)
            self._admitting.clear()
            try:
                await self._idle.wait()
                self._is_swapping = True
                return JSONResponse({"paused_seconds": await self._swap_when_idle(engine, label)})
            except Exception as error:
                log.exception("The swap to %s failed.", label)
                return _error(500, f"The swap failed: {error}")
            finally:
                self._is_swapping = False
                self._admitting.set()

    async def _swap_when_idle(self, engine: Any, label: str) -> float:
        began = time.perf_counter()
        await engine.pause_generation(mode="wait", clear_cache=True)
        try:
            self._is_torn = True
            await engine.update_weight_version(_TORN)
            await engine.start_weight_update()
            await engine.update_weights(WeightTransferUpdateRequest(update_info={"label": label}))
            await engine.finish_weight_update(label)
            self._is_torn = False
        finally:
            await engine.resume_generation()
        log.info("Now serving %s, after a pause of %.3f s.", label, seconds := time.perf_counter() - began)
        return seconds


def _error(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": {"message": message}}, status)
