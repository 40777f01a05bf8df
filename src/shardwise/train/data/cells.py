"""Lists and objects that a table's cell holds as text."""

import ast
import re
import warnings
from typing import Any

from shardwise.train.data.json_reader import DECODER
from shardwise.train.data.rows import MAX_ROW_CHARS, Place, printable, quoted

# NumPy prints an array with no commas between its items. Strings are matched so as to be passed over.
_STRING_OR_MISSING_COMMA = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}(?=\s+\{)""")


def deserialized(place: Place, column: str, value: Any) -> Any:
    """A table's cell holds a list as JSON or, if pandas or `datasets` wrote it, as a Python literal."""
    if not isinstance(value, str):
        return value
    if len(value) > MAX_ROW_CHARS:
        raise place.too_large()
    try:
        return DECODER.decode(value.strip())
    except (ValueError, RecursionError) as error:
        reason = printable(getattr(error, "msg", error))
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(_STRING_OR_MISSING_COMMA.sub(lambda found: found[1] or "},", value.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise place.error(
            f"`{column}` is {quoted(value)}, which is not valid JSON ({reason}). Write it as a JSON list of objects."
        ) from None
