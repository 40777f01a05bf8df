"""Which keys each query sees, in memory that grows with the length and not with its square.

Under causality, padding, packing and windows, a query sees one *span* of keys. Neighbouring queries whose spans move
alike form a `Band`, which a fused kernel computes with no mask. Only other queries need one, a few rows at a time.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_SCANNED_ELEMENTS = 1 << 24

Visible = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From indices of batch rows, of queries and of keys, which broadcast together, to whether the query sees the key."""


class Spans(NamedTuple):
    """Each is rows by queries. A query sees `counts` keys, from `starts` up to `stops`."""

    starts: np.ndarray
    stops: np.ndarray
    counts: np.ndarray


@dataclass(frozen=True)
class Band:
    """Queries, with all the keys that they see. Each sees at least one."""

    rows: slice
    queries: range
    """Their places among this rank's queries."""
    keys: range
    causal: bool = False
    """The last query sees the last key, and each earlier query stops one key sooner."""
    sliding: bool = False
    """The first query sees the first key, and each later query starts one key later."""
    irregular: Callable[[range, range], Tensor] | None = None
    """If those two do not describe it: the mask for some of its queries and keys."""

    def chunks(self, size: int) -> Iterator["Band"]:
        for start in range(0, len(self.queries), size):
            queries = self.queries[start : start + size]
            later = self.queries.stop - queries.stop
            keys = range(self.keys.start + start * self.sliding, self.keys.stop - later * self.causal)
            yield replace(self, queries=queries, keys=keys)

    def mask(self, device: torch.device) -> Tensor | None:
        """Queries by keys. None if all see all."""
        if self.irregular:
            return self.irregular(self.queries, self.keys)
        if not (self.causal or self.sliding):
            return None
        mask = torch.ones(len(self.queries), len(self.keys), dtype=torch.bool, device=device)
        if self.causal:
            mask.tril_(len(self.keys) - len(self.queries))
        return mask.triu_() if self.sliding else mask


class Mask:
    def __init__(self, spans: Spans, keys: int) -> None:
        """One row of `spans` stands for all rows of a batch."""
        self.spans, self.keys = spans, keys
        self._bands: dict[tuple[range, ...], list[Band]] = {}

    @staticmethod
    def plain(queries: int, keys: int, *, causal: bool) -> "Mask":
        stops = np.minimum(np.arange(1, queries + 1), keys) if causal else np.full(queries, keys)
        return Mask.up_to(stops[None], keys)

    @staticmethod
    def up_to(stops: np.ndarray, keys: int) -> "Mask":
        return Mask(Spans(np.zeros_like(stops), stops, stops), keys)

    @property
    def queries(self) -> int:
        return self.spans.starts.shape[1]

    def bands(self, ranges: tuple[range, ...]) -> list[Band]:
        """For a rank that has these ranges of the queries, end to end. All layers share the answer."""
        if ranges not in self._bands:
            spans = self.spans
            is_shared = all((each == each[0]).all() for each in spans) and not _has_gaps(spans).any()
            rows = [slice(None)] if is_shared else [slice(row, row + 1) for row in range(len(spans.starts))]
            self._bands[ranges] = [band for row in rows for band in self._bands_of(row, ranges)]
        return self._bands[ranges]

    def _bands_of(self, rows: slice, ranges: Sequence[range]) -> Iterator[Band]:
        place = 0
        for own in ranges:
            spans = Spans(*(each[rows.start or 0, own.start : own.stop] for each in self.spans))
            for run, causal, sliding in _runs(spans):
                keys = range(spans.starts[run.start : run.stop].min(), spans.stops[run.start : run.stop].max())
                irregular = self._irregular(rows.start, own.start - place) if _has_gaps(spans, run.start) else None
                yield Band(rows, range(place + run.start, place + run.stop), keys, causal, sliding, irregular)
            place += len(own)

    def _irregular(self, row: int, shift: int) -> Callable[[range, range], Tensor]:
        raise AssertionError("A mask that is given by its spans has no gaps.")


class FunctionMask(Mask):
    """A mask as transformers describes it: a function of the indices, and which keys are no padding."""

    def __init__(
        self, visible: Visible, real: Tensor | None, shape: tuple[int, int, int], device: torch.device, *, local: bool
    ) -> None:
        """`shape` is rows, queries and keys. With `local`, `visible` gives each query one span, with itself in it."""
        self._visible, self._real, self._device, self._is_local = visible, real, device, local
        self._rows, self._queries, self.keys = shape
        self._bands = {}

    @property
    def queries(self) -> int:
        return self._queries

    @cached_property
    def spans(self) -> Spans:  # type: ignore[override]
        """The host waits for the device, once."""
        found = self._bisected() if self._is_local else self._scanned()
        return Spans(*torch.stack(found).cpu().numpy())

    def _bisected(self) -> list[Tensor]:
        rows, queries = self._indices(range(self._rows))[:, None], self._indices(range(self._queries))[None]
        ends = []
        for direction in (-1, 1):
            end = queries.expand(self._rows, -1)
            for power in reversed(range(self.keys.bit_length())):
                further = (end + direction * (1 << power)).clamp(0, self.keys - 1)
                end = torch.where(self._visible(rows, queries, further), further, end)
            ends.append(end)
        starts, stops = ends[0], ends[1] + 1
        if self._real is None:
            return [starts, stops, stops - starts]
        # Padding at either end of a span shortens it. Padding within it leaves a gap.
        before = torch.nn.functional.pad(self._real.cumsum(1), (1, 0))
        first, last = before.gather(1, starts), before.gather(1, stops)
        return [torch.searchsorted(before, first, right=True) - 1, torch.searchsorted(before, last), last - first]

    def _scanned(self) -> list[Tensor]:
        step, found = max(1, _SCANNED_ELEMENTS // (self._rows * self.keys)), []
        for start in range(0, self._queries, step):
            tile = self._tile(range(self._rows), range(self._queries)[start : start + step], range(self.keys)).byte()
            found.append(torch.stack([tile.argmax(-1), self.keys - tile.flip(-1).argmax(-1), tile.sum(-1)]))
        return list(torch.cat(found, -1))

    def _irregular(self, row: int, shift: int) -> Callable[[range, range], Tensor]:
        def mask(queries: range, keys: range) -> Tensor:
            return self._tile(range(row, row + 1), range(queries.start + shift, queries.stop + shift), keys)[0]

        return mask

    def _tile(self, rows: range, queries: range, keys: range) -> Tensor:
        indices = self._indices(rows)[:, None, None], self._indices(queries)[:, None], self._indices(keys)
        tile = self._visible(*indices).expand(len(rows), len(queries), len(keys))
        return tile if self._real is None else tile & self._real[rows.start : rows.stop, None, keys.start : keys.stop]

    def _indices(self, span: range) -> Tensor:
        return torch.arange(span.start, span.stop, device=self._device)


def _has_gaps(spans: Spans, at: int | slice = slice(None)) -> np.ndarray:
    return (spans.counts[at] > 0) & (spans.counts[at] != spans.stops[at] - spans.starts[at])


def _runs(spans: Spans) -> Iterator[tuple[range, bool, bool]]:
    """One row's queries in runs, each with whether it is causal and sliding. Those that see no key are left out."""
    gaps, starts, stops = _has_gaps(spans), np.diff(spans.starts), np.diff(spans.stops)
    plain = ~gaps & (spans.counts > 0)
    # How each query follows from the one before: 0 to 3 are the four kinds of band, 4 is irregular, and -1 is neither.
    is_step = plain[:-1] & plain[1:] & np.isin(starts, (0, 1)) & np.isin(stops, (0, 1))
    links = np.where(is_step, 2 * starts + stops, np.where(gaps[:-1] & gaps[1:], 4, -1))
    changes = [*(np.flatnonzero(np.diff(links)) + 1).tolist(), len(links)]
    start = 0
    while start < len(plain):
        link = int(links[start]) if start < len(links) else -1
        last = start if link < 0 else changes[bisect.bisect_right(changes, start)]
        if spans.counts[start]:
            yield range(start, last + 1), link in (1, 3), link in (2, 3)
        start = last + 1
