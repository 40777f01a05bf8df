"""The socket on which a rank answers `shardwise status`, and that command's side of it.

It is in Linux's abstract namespace, so it goes when the process does, however that ends. Such a socket has no file
permissions. So each side has the kernel say whose the other process is, and hangs up on another user's.

The rank first sends a line that names its job. It then answers one line of JSON with the reports of all ranks.
"""

import asyncio
import json
import os
import re
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardwise.diagnosis.report import Report

_LONGEST_LINE = 1 << 30
_REQUEST_SECONDS = 60.0


class Listener(NamedTuple):
    pid: int
    name: str


def listen() -> socket.socket | None:
    """None where there are no such sockets."""
    if not hasattr(socket, "SO_PEERCRED"):
        return None
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(f"\0shardwise/{os.geteuid()}/{os.getpid()}/{secrets.token_hex(4)}")
        listener.listen()
    except OSError:
        listener.close()
        return None
    return listener


def _is_own_user(writer: asyncio.StreamWriter) -> bool:
    credentials = struct.Struct("iII")
    peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return credentials.unpack(peer)[1] == os.geteuid()


async def serve(
    listener: socket.socket, job: Callable[[], str], reports: Callable[[bool], Awaitable[list[Report]]]
) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError, ValueError, asyncio.CancelledError):
                if _is_own_user(writer):
                    writer.write(json.dumps(job()).encode() + b"\n")
                    with_stacks = bool(json.loads(await asyncio.wait_for(reader.readline(), _REQUEST_SECONDS)))
                    writer.write(json.dumps([vars(each) for each in await reports(with_stacks)]).encode() + b"\n")
                    await writer.drain()
        finally:
            writer.close()

    return await asyncio.start_unix_server(answer, sock=listener)


def listeners() -> list[Listener]:
    """Those on this host that claim to be this user's. It contacts none."""
    found = re.findall(rf"@(shardwise/{os.geteuid()}/(\d+)/[0-9a-f]+)$", _socket_table(), re.MULTILINE)
    return sorted({Listener(int(pid), name) for name, pid in found})


def _socket_table() -> str:
    with suppress(OSError):
        return Path("/proc/net/unix").read_text(errors="replace")
    return ""


async def ask_job(listener: Listener) -> str:
    """Raises an OSError unless that rank is there, and this user's."""
    reader, writer = await _connect(listener)
    try:
        return str(json.loads(await reader.readuntil()))
    except EOFError as error:
        raise ConnectionError("the connection was closed") from error
    finally:
        writer.close()


async def ask_reports(listener: Listener, *, with_stacks: bool) -> list[Report]:
    reader, writer = await _connect(listener)
    try:
        await reader.readuntil()
        writer.write(json.dumps(with_stacks).encode() + b"\n")
        return [Report(**fields) for fields in json.loads(await reader.readuntil())]
    except EOFError as error:
        raise ConnectionError("the connection was closed") from error
    finally:
        writer.close()


async def _connect(listener: Listener) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reader, writer = await asyncio.open_unix_connection(f"\0{listener.name}", limit=_LONGEST_LINE)
    if not _is_own_user(writer):
        writer.close()
        raise PermissionError("it is another user's")
    return reader, writer
