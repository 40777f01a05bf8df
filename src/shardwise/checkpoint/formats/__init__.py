"""Files to and from the schema. `registry` says what a format has to provide."""

from shardwise.checkpoint.formats.lightning_file import (
    FILE,
    HYPERPARAMETER_TYPES,
    HYPERPARAMETERS,
    MASTERS,
    PICKLED,
    SECTIONS,
    VERSION,
    as_lightning,
    draft_beside,
    require_file_path,
    with_master,
    write_file,
)
from shardwise.checkpoint.formats.lightning_loading import is_single_file, read_file
from shardwise.checkpoint.formats.registry import (
    MARKERS,
    Reader,
    announce,
    by_name,
    detect,
    format_in,
    readable_format_in,
    refuse_other_format,
    remove_from_bucket,
)

__all__ = [
    "FILE",
    "HYPERPARAMETERS",
    "HYPERPARAMETER_TYPES",
    "MARKERS",
    "MASTERS",
    "PICKLED",
    "SECTIONS",
    "VERSION",
    "Reader",
    "announce",
    "as_lightning",
    "by_name",
    "detect",
    "draft_beside",
    "format_in",
    "is_single_file",
    "read_file",
    "readable_format_in",
    "refuse_other_format",
    "remove_from_bucket",
    "require_file_path",
    "with_master",
    "write_file",
]
