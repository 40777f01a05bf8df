"""Which files make up a DeepSpeed checkpoint, and what their names alone rule out."""

import re
from dataclasses import dataclass

from shardwise.errors import CheckpointError, DamagedError
from shardwise.object_store import AnyPath

PARALLEL_CURE = (
    "Only data-parallel checkpoints are read. Load it in DeepSpeed with the layout that saved it, gather the weights "
    "into one state dict, and start from those."
)
OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_?mp_rank_00_optim_states\.pt")

_LATEST = ("latest", "latest_universal")
_MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_00_model_states\.pt")
_ANY_FILE = re.compile(r".*mp_rank_\d+_(model|optim)_states\.pt")
_REFUSED = {
    r"layer_\d+-(model_\d+-)?model_states\.pt": f"was saved with pipeline parallelism. {PARALLEL_CURE}",
    r"((layer_\d+_)?expert|expp_rank)_\d+_mp_rank_.+": f"was saved with expert parallelism. {PARALLEL_CURE}",
    r".*mp_rank_(?!00_)\d+_\w+_states\.pt": f"was saved with tensor or pipeline parallelism. {PARALLEL_CURE}",
    r"zero": "is a universal checkpoint. Give the folder that ds_to_universal.py made it from.",
    r"offloaded_tensors": "has its optimizer in NVMe swap files. Start from weights that save_16bit_model wrote.",
}


@dataclass
class Listing:
    """The files of one save, by saving rank. Below stage 3, only rank 0 has a model file."""

    folder: AnyPath
    """The tag's folder."""
    tag: str
    """The way to it from the folder that was given, which is empty if that is the same."""
    models: dict[int, str]
    optimizers: dict[int, str]

    def require_ranks(self, count: int, is_stage3: bool) -> None:
        for files, wanted in ((self.optimizers, count), (self.models, count if is_stage3 else 1)):
            if stale := [name for rank, name in sorted(files.items()) if rank >= wanted]:
                raise mixed(self.folder, f"it was saved by {count} ranks, and also has {stale[0]}")
            if len(files) < wanted:
                rank = next(rank for rank in range(wanted) if rank not in files)
                name = files[0].replace("pp_rank_0", f"pp_rank_{rank}")
                raise _missing(self.folder, f"{name}, and has that file for only {len(files)} of {wanted} ranks")


def holds_deepspeed(folder: AnyPath) -> bool:
    """Whether `folder` is a tag's folder, or has a `latest` that names one."""
    return _tag_folder(folder) is not None


def list_files(given: AnyPath) -> Listing:
    if (found := _tag_folder(given)) is None:
        raise CheckpointError(f"{given} no longer holds a DeepSpeed checkpoint. Load it when nothing is saving there.")
    tag, names = found
    folder = given / tag if tag else given
    for pattern, fault in _REFUSED.items():
        if any(re.fullmatch(pattern, name) for name in names):
            raise CheckpointError(f"{folder} {fault}")
    listing = Listing(folder, tag, {}, {})
    for files, kind in ((listing.models, _MODEL_FILE), (listing.optimizers, OPTIMIZER_FILE)):
        for match in filter(None, map(kind.fullmatch, names)):
            if (other := files.setdefault(int(match[1] or 0), match[0])) != match[0]:
                raise mixed(folder, f"it has both {other} and {match[0]}")
    if 0 not in listing.models:
        raise _missing(folder, "rank 0's model_states.pt")
    if 0 not in listing.optimizers and (listing.optimizers or listing.models[0].startswith("zero")):
        raise _missing(folder, "rank 0's optim_states.pt, which holds a part of the weights")
    return listing


def mixed(folder: AnyPath, evidence: str) -> DamagedError:
    return DamagedError(
        f"{folder} has files from different saves: {evidence}. DeepSpeed overwrites a tag in place and deletes "
        "nothing. Put back the files of one save alone, or use another checkpoint."
    )


def _missing(folder: AnyPath, what: str) -> DamagedError:
    return DamagedError(
        f"{folder} lacks {what}. If each host saved to its own disk, copy the files of all of them into one folder. "
        "Otherwise the save did not finish, so use another checkpoint."
    )


def _tag_folder(folder: AnyPath) -> tuple[str, list[str]] | None:
    """The tag and its files. Published models often keep `latest` alone, and those are no checkpoints."""
    tag, names = "", _names_in(folder)
    if not any(map(_ANY_FILE.fullmatch, names)):
        pointer = next((folder / name for name in _LATEST if name in names), None)
        if pointer is None or not pointer.is_file() or pointer.stat().st_size > 255:
            return None
        tag = pointer.read_bytes().decode(errors="replace").strip()
        if not tag.isprintable() or any(step in ("", ".", "..") for step in tag.split("/")):
            return None
        names = _names_in(folder / tag)
    return (tag, names) if any(map(_ANY_FILE.fullmatch, names)) else None


def _names_in(folder: AnyPath) -> list[str]:
    return sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
