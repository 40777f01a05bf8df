"""Bytes to text: compression, encodings and line ends, in bounded memory."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from shardwise.train.data.rows import MAX_ROW_CHARS, Place

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BYTE_ORDER_MARK = "\ufeff"

_SNIFFED_BYTES = 1 << 16
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_FOREIGN_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Office file",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"%PDF-": "a PDF file",
    b"{\\rtf1": "a Rich Text file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x1f\x8b": "compressed with gzip, but not named .gz",
}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"

# Decoders work a block ahead, so their exceptions cannot name a line. Bad bytes become a lone surrogate instead, which
# no valid input decodes to, and are reported when the reader gets there.
_UNDECODABLE = "\udcff"
_MARK_UNDECODABLE = "shardwise.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (_UNDECODABLE, error.end))
_NOT_TEXT = re.compile(f"[\0{_UNDECODABLE}]")


class TextFile:
    """A decoded file whose line ends are all `\\n`."""

    def __init__(self, name: str, stream: IO[str]) -> None:
        self.name = name
        self._stream = stream
        self._line = 1

    def read(self, size: int) -> str:
        return self._checked(self._stream.read(size))

    def lines(self) -> Iterator[tuple[Place, str]]:
        while True:
            place = Place(self.name, self._line)
            line = self._checked(self._stream.readline(MAX_ROW_CHARS + 1))
            if not line:
                return
            if len(line) > MAX_ROW_CHARS and not line.endswith("\n"):
                raise place.too_large()
            # Files joined with `cat` have a mark at the start of each part.
            yield place, line.lstrip(BYTE_ORDER_MARK)

    def _checked(self, text: str) -> str:
        if bad := _NOT_TEXT.search(text):
            place = Place(self.name, self._line + text.count("\n", 0, bad.start()))
            if bad.group() == "\0":
                raise place.error("there is a NUL byte, so this is not text, or it is damaged. Save it as UTF-8 text.")
            raise place.error(
                "this is not valid UTF-8 or UTF-16, and another encoding cannot be told for sure. Save the file as "
                'UTF-8 ("CSV UTF-8" in Excel), or convert it: iconv -f WINDOWS-1252 -t UTF-8'
            )
        self._line += text.count("\n")
        return text


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextFile]:
    opener = DECOMPRESSORS.get(path.suffix.lower(), open)
    with opener(path, "rb") as binary:
        head = binary.read(_SNIFFED_BYTES)
        binary.seek(0)
        for magic, kind in _FOREIGN_FORMATS.items():
            if head.startswith(magic):
                raise Place(str(path)).error(f"this is {kind}. Unpack it, or save it as text, CSV or JSON Lines.")
        with io.TextIOWrapper(binary, encoding=encoding or _encoding_of(head), errors=_MARK_UNDECODABLE) as stream:
            yield TextFile(str(path), stream)


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(_LFS_POINTER):
        raise Place(str(path)).error("this is a Git LFS pointer, not the data. Run: git lfs pull")


def _encoding_of(head: bytes) -> str:
    for encoding in _WIDE_ENCODINGS:
        if head.startswith(BYTE_ORDER_MARK.encode(encoding)):
            return encoding
    if b"\0" not in head:
        return "utf-8"
    # No mark, but NUL bytes: the halves of spaces, newlines and punctuation in a wide encoding, or else damage. Nearly
    # any bytes decode as UTF-16, so a reading counts only if such characters come out of it.
    valid_utf8 = _decoded(head, "utf-8") is not None
    best, most_ascii = "utf-8", 0
    for encoding in _WIDE_ENCODINGS:
        text = _decoded(head, encoding)
        if text is None or "\0" in text:
            continue
        ascii_chars = len(text.encode("ascii", "ignore"))
        plausible = ascii_chars > len(text) / 10 or (not valid_utf8 and "\n" in text)
        if plausible and ascii_chars > most_ascii:
            best, most_ascii = encoding, ascii_chars
    return best


def _decoded(head: bytes, encoding: str) -> str | None:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(head, final=False)
    except UnicodeDecodeError:
        return None
