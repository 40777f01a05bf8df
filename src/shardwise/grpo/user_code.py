"""The user's reward functions and tools: loading them from their files, and calling them, async or not."""

import ast
import asyncio
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import xxhash

from shardwise.errors import ShardwiseError
from shardwise.launch.console import describe
from shardwise.train.data.rows import listed, quoted

_FOLDERS: set[Path] = set()  # Of the files that have been run.


class UserFunction:
    """What `option` names as FILE:NAME. Making one runs the file, unless this process has run it already."""

    def __init__(self, option: str, spec: str, example: str) -> None:
        file, _, self.name = spec.rpartition(":")
        if not file or not self.name.isidentifier():
            raise ShardwiseError(f"{option} is {quoted(spec)}. Give a file and a function in it, as in {example}")
        self.path = Path(file).expanduser().absolute()
        try:
            source = self.path.read_bytes()
        except OSError as error:
            cure = "" if file.endswith(".py") else " Give a file. It can import the function from a module."
            raise ShardwiseError(f"{option}: cannot read {file}: {error.strerror}.{cure}") from error
        self.identity = f"{self.name} (file {xxhash.xxh32_hexdigest(source)})"
        try:
            module = _run(self.path, source)
        except (Exception, SystemExit) as error:
            raise ShardwiseError(f"{option}: loading {self.path} raised {self.trace(error)}.") from error
        self.function: Any = getattr(module, self.name, None)
        if not callable(self.function):
            own = [name for name, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__]
            raise ShardwiseError(
                f"{option}: {self.path} has no function {self.name}. It defines {listed(own) or 'none'}."
            )

    def trace(self, error: BaseException) -> str:
        """The error, with the last line of the user's file that it passed."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self.path)]
        return describe(error) + (f" ({self.path.name}, line {lines[-1]})" if lines else "")


@cache  # As with an import, the functions of one file share its state, and what it loads is loaded once.
def _run(path: Path, source: bytes) -> ModuleType:
    if str(path.parent) not in sys.path:  # Last, so that its neighbours hide none of the modules we use.
        sys.path.append(str(path.parent))
    _FOLDERS.add(path.resolve().parent)
    _check_neighbours(path, source)
    # By its own name, other files that import it share its state, and a spawned process finds its functions.
    is_importable = path.suffix == ".py" and _file_of(path.stem) == path.resolve()
    name = path.stem if is_importable else f"shardwise_user_{xxhash.xxh32_hexdigest(os.fsencode(path))}"
    if getattr(sys.modules.get(name), "__spec__", None):  # Another file has imported it.
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)  # Dataclasses and pickle look it up there.
    module.__file__ = str(path)
    with _undoing_changes():
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _file_of(name: str) -> Path | None:
    """What `import name` would give."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:
        file = None if "." in name else getattr(find_spec(name), "origin", None)
    return Path(file).resolve() if file else None


def _check_neighbours(path: Path, source: bytes) -> None:
    """A process has one module of each name, so the `utils.py` of one folder would pass for that of another."""
    for node in ast.walk(ast.parse(source, path)):
        names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names = [node.module]
        for name in (each.partition(".")[0] for each in names):
            own = getattr(PathFinder.find_spec(name, [str(path.parent)]), "origin", None)
            if own and (found := _file_of(name)) and found != Path(own).resolve():
                folder = found.parent.parent if found.name == "__init__.py" else found.parent
                if folder in _FOLDERS:
                    raise ImportError(f"its import of {name} would give {found}, not {own}. Rename one of them")


@contextmanager
def _undoing_changes() -> Iterator[None]:
    """Code that runs a judge or a sandbox often changes these. Training would lose its gradients, or its folder."""
    folder, dtype, device = os.getcwd(), torch.get_default_dtype(), torch.get_default_device()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        os.chdir(folder)
        torch.set_default_dtype(dtype)
        if torch.get_default_device() != device:
            torch.set_default_device(None if device.type == "cpu" else device)


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    error: BaseException | None = None


def call_all(calls: Iterable[Callable[[], Any]]) -> Generator[tuple[int, Outcome], None, None]:
    """Each call's index and outcome. Closing the iterator cancels what has not finished.

    Plain functions run one after another on this thread, where they can use signals. What an async function returns
    starts at once on another thread, so all of those run together.
    """
    with _undoing_changes():
        yield from _outcomes(calls)


def _outcomes(calls: Iterable[Callable[[], Any]]) -> Iterator[tuple[int, Outcome]]:
    running: dict[int, Future[Outcome]] = {}
    try:
        for index, call in enumerate(calls):
            try:
                outcome = Outcome(call())
            except (Exception, SystemExit) as error:
                outcome = Outcome(error=error)
            if inspect.isawaitable(outcome.value):
                running[index] = asyncio.run_coroutine_threadsafe(_outcome(outcome.value), _event_loop(os.getpid()))
            else:
                yield index, outcome
        indices = {future: index for index, future in running.items()}
        for future in as_completed(indices):
            yield indices[future], future.result()
    finally:
        for future in running.values():
            future.cancel()


async def _outcome(awaitable: Awaitable[Any]) -> Outcome:
    try:
        return Outcome(await awaitable)
    except BaseException as error:
        return Outcome(error=error)


@cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One for the life of a process, because a client or a semaphore works only on the loop that first used it."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # In any task these stop the loop, and we would wait forever.
                loop.run_forever()

    threading.Thread(target=serve, name="shardwise-async-functions", daemon=True).start()
    return loop
