"""Rows of a CSV or TSV file. Cells stay text: `NA` and `007` are what they say."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from shardwise.train.data.columns import COLUMNS, EXPECTED_COLUMNS, SHAPES, Columns, column_name
from shardwise.train.data.decoding import TextFile
from shardwise.train.data.rows import MAX_ROW_CHARS, DataWarnings, Origin, Row, quoted

_DELIMITERS = ",;\t|"
# In a table of one column a comma is part of the text. `TextFile` lets no NUL through, so this splits nothing.
_NO_DELIMITER = "\0"
_FENCE = "```"  # comes along when a table is copied from a page
_HEADER_SEARCH_LINES = 50
_MOST_TITLES = 5  # lines above a header, if one of them looks like a header itself
_LONGEST_HEADER = 100_000


class Header(NamedTuple):
    spellings: list[str]
    names: list[str]
    ours: set[str | None]
    delimiter: str
    padded: bool  # typed as `a, b`: the space after a delimiter is not part of a cell

    @property
    def is_complete(self) -> bool:
        return any(set(shape) <= self.ours for shape in SHAPES)

    @property
    def may_be_prose(self) -> bool:
        """A sentence such as "Text, like speech, ..." also begins with a column's name and a comma."""
        return self.padded and not any(len(shape) > 1 and set(shape) <= self.ours for shape in SHAPES)

    @property
    def is_unmistakable(self) -> bool:
        """Neither a title nor a line of text looks like this."""
        return self.is_complete and self.width > 1 and not self.may_be_prose

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def parse_header(line: str, columns: Columns) -> Header | None:
    """`line` as a header, if it names a column that we know. That also settles the delimiter, with no guessing."""
    if len(line) > _LONGEST_HEADER:
        return None
    readings = []
    for delimiter in _DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        spellings, names = [cell.strip() for cell in cells], list(map(column_name, cells))
        if COLUMNS & (ours := set(map(columns.name_of, names))):
            splitter = delimiter if len(names) > 1 else _NO_DELIMITER
            readings.append(Header(spellings, names, ours, splitter, f"{delimiter} " in line))
    return max(readings, key=lambda header: len(header.names), default=None)


def read_table(file: TextFile, columns: Columns, warnings: DataWarnings) -> Iterator[Row]:
    # The limit is the process's. It is only ever raised here, and `_records` enforces ours.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS + 1))
    lines = file.lines()
    top = []
    for number, line in islice(lines, _HEADER_SEARCH_LINES):
        top.append((number, line))
        if len(line) > _LONGEST_HEADER:  # This is data, so the header is above it.
            break
    filled = [(Origin(file.name, number), line) for number, line in top if line.strip(_DELIMITERS + ' "\n')]
    if not filled and len(top) < _HEADER_SEARCH_LINES:
        return
    titles, header = _find_header(file.name, filled, columns)
    if titles:
        warnings.count("Skipped {} above the header", filled[0][0], noun="line", times=titles)
    header_line = filled[titles][0].line
    fenced = filled[0][1].startswith(_FENCE)
    for origin, cells in _records(file.name, chain(top[header_line:], lines), header):
        if not any(cell.strip() for cell in cells) or (fenced and cells == [_FENCE]):
            continue
        if (
            header.width > 1
            and len(cells) == len(header.names)
            and [column_name(cell) for cell in cells] == header.names
        ):
            warnings.count("Skipped {}", origin, noun="repeated header")
            continue
        _check_width(origin, cells, header)
        named = zip(header.spellings, cells, strict=False)
        yield Row.of(origin, ((spelling, cell) for spelling, cell in named if spelling), columns)


def _find_header(name: str, filled: list[tuple[Origin, str]], columns: Columns) -> tuple[int, Header]:
    """The header, and its index in `filled`."""
    headers = {index: header for index, (_, line) in enumerate(filled) if (header := parse_header(line, columns))}
    if not headers:
        origin, line = filled[0] if filled else (Origin(name, 1), "")
        raise origin.error(
            f"found {quoted(line.strip())}, and no header in the first {_HEADER_SEARCH_LINES} lines. "
            f"Add a line that names the columns: {EXPECTED_COLUMNS}. Or name its own with `columns` in a --config file."
        )
    index = min(headers)
    first, below = headers[index], headers.get(index + 1)
    if not first.is_unmistakable:
        # A title may itself be "Messages" or "Text, cleaned".
        if below and below.is_complete and (not first.is_complete or below.width == 1):
            index += 1
        index = next((at for at, header in headers.items() if header.is_unmistakable and at <= _MOST_TITLES), index)
    header = headers[index]
    Row.of(filled[index][0], ((name, "") for name in header.names), columns)  # refuses a repeated column
    return index, header


def _check_width(origin: Origin, cells: list[str], header: Header) -> None:
    """Too many or too few cells mean that a delimiter or line break inside a cell has shifted the rest."""
    named = max(index for index, name in enumerate(header.names) if name) + 1
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        raise origin.error(
            f"the header has {named} columns but this row has {len(cells)}. Put double quotes around any cell that "
            f"holds {quoted(header.delimiter)} or a line break, or remove the line if it is not data."
        )


def _records(name: str, lines: Iterator[tuple[int, str]], header: Header) -> Iterator[tuple[Origin, list[str]]]:
    """The cells of each record, with the line on which it starts: a quoted cell may span lines."""
    start = chars = 0

    def bounded_lines() -> Iterator[str]:
        nonlocal start, chars
        for number, line in lines:
            if start or line != "\n":
                start, chars = start or number, chars + len(line)
                if chars > MAX_ROW_CHARS + 1:
                    raise Origin(name, start).too_large()
                yield line

    try:
        for cells in csv.reader(
            bounded_lines(), delimiter=header.delimiter, skipinitialspace=header.padded, strict=True
        ):
            yield Origin(name, start), cells
            start = chars = 0
    except csv.Error:
        raise Origin(name, start).error(
            'a cell that opens with " does not close with one. Put the whole cell in double quotes, and write each '
            'quote inside it twice ("").'
        ) from None
