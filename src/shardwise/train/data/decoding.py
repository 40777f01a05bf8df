"""Bytes to text, in bounded memory."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import chardet
from xopen import xopen

from shardwise.train.data.rows import MAX_ROW_CHARS, Origin

BYTE_ORDER_MARK = "\ufeff"

_BLOCK = 1 << 16
# A legacy encoding can only be guessed, and a wrong guess gives wrong text with no error.
_UNICODE = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Files joined with `cat` have a mark at the start of each part.
_MARKS = re.compile(f"^{BYTE_ORDER_MARK}+", re.MULTILINE)

# Decoders work a block ahead, so their exceptions cannot name a line. Bad bytes become a lone surrogate instead, which
# no valid input decodes to, and are reported when the reader gets there.
_UNDECODABLE = "\udcff"
codecs.register_error("shardwise.mark", lambda error: (_UNDECODABLE, error.end))
_NOT_TEXT = re.compile(f"[\0{_UNDECODABLE}]")


class TextFile:
    """A decoded file whose line ends are all `\\n`."""

    def __init__(self, name: str, stream: IO[str], encoding: str) -> None:
        self.name = name
        self._stream = stream
        self._encoding = encoding
        self._line = 1

    def read(self, size: int) -> str:
        return self._checked(self._stream.read(size))

    def blocks(self) -> Iterator[str]:
        """Each ends with a whole line."""
        while block := self.read(_BLOCK):
            origin, room = Origin(self.name, self._line), MAX_ROW_CHARS - len(block.rpartition("\n")[2])
            rest = self._checked(self._stream.readline(room + 1))
            if len(rest) > room and not rest.endswith("\n"):
                raise origin.too_large()
            yield _MARKS.sub("", block + rest)

    def lines(self) -> Iterator[tuple[int, str]]:
        return enumerate((line for block in self.blocks() for line in io.StringIO(block)), 1)

    def _checked(self, text: str) -> str:
        if bad := _NOT_TEXT.search(text):
            origin = Origin(self.name, self._line + text.count("\n", 0, bad.start()))
            fault = "there is a NUL byte, so this is not text" if bad[0] == "\0" else f"this is not {self._encoding}"
            raise origin.error(
                f'{fault}. Save the file as UTF-8 text ("CSV UTF-8" in Excel) or, if you know its encoding, give the '
                "source an `encoding` in a --config file."
            )
        self._line += text.count("\n")
        return text


@contextmanager
def open_text(path: Path, encoding: str | None, name: str | None = None) -> Iterator[TextFile]:
    """`name` is what errors call the file, if not its path."""
    expected = f"valid {encoding or 'UTF-8 or UTF-16'}"
    if encoding is None:
        with xopen(path, "rb", threads=0) as binary:
            encoding = chardet.detect(binary.read(_BLOCK), include_encodings=_UNICODE, no_match_encoding="utf-8")[
                "encoding"
            ]
    with xopen(path, "rt", threads=0, encoding=encoding or "utf-8", errors="shardwise.mark") as stream:
        yield TextFile(name or str(path), stream, expected)
