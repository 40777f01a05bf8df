"""Many small reads as few large requests, sent ahead of need."""

from bisect import bisect_right
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from shardwise.object_store.path import ObjectPath
from shardwise.object_store.streams import PARALLEL_REQUESTS, PART_BYTES

_BATCH_BYTES = 4 * PART_BYTES
_BATCHES_AHEAD = 2
_LEAST_BYTES = 64 << 10


@dataclass
class _Request:
    path: ObjectPath
    start: int
    stop: int
    batch: int
    reply: Future[memoryview] | None = None


class Prefetcher:
    """Reads ranges of objects, in the order that `expect` has announced. Other reads work too, more slowly.

    The announced ranges are cut into batches, and neighbours within a batch share a request. A read starts its own
    batch and the next few, and drops the others. So memory is bounded however often the ranges are gone through.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(PARALLEL_REQUESTS, "shardwise-prefetch")
        self._batches: list[list[_Request]] = []
        self._by_path: dict[ObjectPath, list[_Request]] = {}
        self._started: set[int] = set()
        self._kept = 0
        self._last: tuple[ObjectPath | None, int, memoryview] = None, 0, memoryview(b"")

    def expect(self, ranges: Iterable[tuple[ObjectPath, int, int]], keep_bytes: int) -> None:
        """The ranges are equal or disjoint. The first `keep_bytes` of them are never dropped, so are fetched once."""
        self._drop(self._started)
        self._batches, self._by_path, self._kept = [], {}, keep_bytes // _BATCH_BYTES
        room, by_end = 0, dict[tuple[ObjectPath, int], _Request]()
        for path, first, last in dict.fromkeys(ranges):
            for start in range(first, last, PART_BYTES):
                stop = min(start + PART_BYTES, last)
                if stop - start > room:
                    self._batches.append([])
                    room, by_end = _BATCH_BYTES, {}
                request = by_end.pop((path, start), None)
                if request is None or stop - request.start > PART_BYTES:
                    request = _Request(path, start, stop, len(self._batches) - 1)
                    self._batches[-1].append(request)
                    self._by_path.setdefault(path, []).append(request)
                request.stop, by_end[path, stop], room = stop, request, room - (stop - start)
        for requests in self._by_path.values():
            requests.sort(key=lambda request: request.start)

    def read(self, path: ObjectPath, start: int, stop: int) -> memoryview:
        """It is shorter than asked for if the object ends before `stop`."""
        requests = self._by_path.get(path, [])
        index = bisect_right(requests, start, key=lambda request: request.start) - 1
        if index < 0 or start >= (request := requests[index]).stop:
            return self._read_unannounced(path, start, stop)
        self._advance(request.batch)
        assert request.reply is not None
        view = request.reply.result()[start - request.start : stop - request.start]
        if stop > request.stop and len(view) == request.stop - start:
            return memoryview(b"".join([view, self.read(path, request.stop, stop)]))
        return view

    def close(self) -> None:
        self._drop(self._started)
        self._pool.shutdown()

    def _read_unannounced(self, path: ObjectPath, start: int, stop: int) -> memoryview:
        """A parser of headers makes many small reads in one place, so the last reply is kept."""
        if stop - start >= _LEAST_BYTES:
            return path.read_range(start, stop)
        last_path, first, data = self._last
        if path != last_path or not first <= start <= stop <= first + len(data):
            _, first, data = self._last = path, start, path.read_range(start, start + _LEAST_BYTES)
        return data[start - first : stop - first]

    def _advance(self, batch: int) -> None:
        wanted = range(batch, min(batch + 1 + _BATCHES_AHEAD, len(self._batches)))
        if self._started.issuperset(wanted):
            return
        # The batch before stays, as a reader that has verified a tensor goes back to its start.
        self._drop({each for each in self._started if each >= self._kept and each not in (batch - 1, *wanted)})
        for each in sorted(set(wanted) - self._started):
            self._started.add(each)
            for request in self._batches[each]:
                request.reply = self._pool.submit(request.path.read_range, request.start, request.stop)

    def _drop(self, batches: set[int]) -> None:
        for request in (request for batch in batches for request in self._batches[batch]):
            if request.reply is not None:
                request.reply.cancel()
                request.reply = None
        self._started = self._started - batches
