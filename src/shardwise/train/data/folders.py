"""Which of a folder's files are data, and of which split. It goes by names alone, so it serves the hub too."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from shardwise.train.data.files import FORMATS, format_by_name, uncompressed
from shardwise.train.data.rows import Origin, listed, quoted
from shardwise.train.folder import RunFolder

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation", "evals"), "validation"),
    **dict.fromkeys(("heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLERS = frozenset({"of", "data", "dataset", "set", "split", "part", "shard", "chunk", "raw", "tokens", "v"})
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_HASH = re.compile(r"-[0-9a-f]{16}\b")
_HELD_OUT = re.compile(r"(held|hold)[-_ ]out", re.IGNORECASE)
_GLUED = re.compile(r"(train|training|test|dev|val|valid|validation|eval)(?:set|data|split|test|[ab])")
_DOUBTFUL = "doubtful"

_HIDDEN_PREFIXES = (".", "__MACOSX", "__pycache__", "~$")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst|html))?|dataset_(infos?|dict)\.json|cache-\w+\.arrow|_success", re.IGNORECASE
)
_NOT_DATA = re.compile(
    r".*(~|\.(png|jpe?g|gif|svg|webp|bmp|tiff?|ico|mp[34]|wav|flac|ogg|mov|py|sh|ipynb|ya?ml|toml|cfg|ini|log|lock|bak"
    r"|tmp|swp|crc|md5|sha\d*|cff|bib|dvc|metadata))|makefile|dockerfile|thumbs\.db|(md5|sha\d+)sums",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Selection:
    files: list[PurePath]
    skipped: dict[PurePath, str]  # with the reason


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Without what a run of ours wrote."""
    if (real := folder.resolve()) in ancestors:  # a link back up the tree
        return
    run = RunFolder(str(folder.absolute()))
    written = run.names if run.holds_run() else set()
    for path in folder.iterdir():
        if path.name.startswith(_HIDDEN_PREFIXES) or path.name in written:
            continue
        if path.is_dir():
            yield from walk(path, ancestors | {real})
        elif path.is_file() or not path.exists():
            yield path  # a broken link too: missing data must be reported, not passed over


def select(folder: str, names: list[PurePath], split: str | None, *, held_out: bool) -> Selection:
    """`names` are relative to `folder`. Data that is `held_out` may be a folder of nothing but test files."""
    everything = set(names)
    found = sorted(name for name in names if not _is_ignored(name, everything))
    skipped = {name: "of a type that is not data" for name in found if _NOT_DATA.fullmatch(name.name)}
    files = [name for name in found if name not in skipped]
    if not any(map(format_by_name, files)):
        raise Origin(folder).error(f"this folder has no data files. Their names must end in {', '.join(FORMATS)}.")

    splits = _splits_of(files, split)
    named = sorted({name for name in splits.values() if name and name != _DOUBTFUL})
    if split and _SPLITS.get(split.lower()) == "train" and "train" not in named:
        split, held_out = None, False
    taken: set[str | None] = {_SPLITS.get(split.lower(), split)} if split else {"train", None, _DOUBTFUL}
    if not split and PurePath("dataset_dict.json") in everything:
        taken = {"train"}
    elif not split and held_out and "train" not in named:
        taken = set(splits.values())
    elif not split and (doubtful := [name for name in files if splits[name] == _DOUBTFUL]):
        raise Origin(str(PurePath(folder, doubtful[0]))).error(
            "this may be named for a held-out split. If it is, rename it for the split alone, as in test.jsonl. If it "
            "is to be trained on, give it as a source of its own or add `train` to its name."
        )
    chosen = [name for name in files if splits[name] in taken]
    if not chosen:
        raise Origin(folder).error(
            f"no file is named for {quoted(split or 'train')}. Splits: {listed(named) or 'none'}. "
            "Choose one with FOLDER@SPLIT."
        )
    if unknown := [name for name in chosen if format_by_name(name) is None]:
        raise Origin(str(PurePath(folder, unknown[0]))).error(
            f"this may be data, but its name ends in none of {', '.join(FORMATS)}. Convert or rename it, give it as a "
            "source of its own, or move it out of the folder."
        )
    outside = f"outside the {quoted(_SPLITS.get((split or 'train').lower(), split))} split"
    return Selection(chosen, skipped | {name: outside for name in files if splits[name] not in taken})


def is_hidden(name: PurePath) -> bool:
    return any(part.startswith(_HIDDEN_PREFIXES) for part in name.parts)


def _is_ignored(name: PurePath, everything: set[PurePath]) -> bool:
    is_state = name.name == "state.json" and name.with_name("dataset_info.json") in everything
    return is_state or is_hidden(name) or bool(_ABOUT_THE_DATA.fullmatch(name.name))


def _splits_of(files: list[PurePath], requested: str | None) -> dict[PurePath, str | None]:
    parts = {name: [*name.parent.parts, uncompressed(name).stem] for name in files}
    stems = {tuple(_words(part)) for each in parts.values() for part in each}
    has_training = any(_SPLITS.get(word) == "train" for stem in stems for word in stem)

    def split_of(name: PurePath) -> str | None:
        if requested and requested.lower() not in _SPLITS:
            is_named = re.compile(rf"{re.escape(requested)}([-_.]\d.*)?").fullmatch
            if any(map(is_named, parts[name])):
                return requested
        found = [_split_named(part, name, stems, has_training=has_training) for part in parts[name]]
        # A test file in a training folder is held out, and so is a training file in a test folder.
        ranked = sorted(filter(None, found), key=lambda split: {"train": 1, _DOUBTFUL: 2}.get(split, 0))
        return ranked[0] if ranked else None

    return {name: split_of(name) for name in files}


def _split_named(part: str, file: PurePath, stems: set[tuple[str, ...]], *, has_training: bool) -> str | None:
    """`stems` has the words of every name in the folder. A text file's name is often a title, with any word in it."""
    words = _words(part)
    at = next((at for at in reversed(range(len(words))) if words[at] in _SPLITS), None)
    if at is None:
        return None
    split, before, after = _SPLITS[words[at]], words[:at], words[at + 1 :]
    is_text = format_by_name(file) == "text"
    is_markup = uncompressed(file).suffix.lower() in (".md", ".markdown", ".rst")
    is_title = is_text and " " in part
    has_twin = any((*before, twin, *after) in stems for twin in ("train", "training") if twin != words[at])
    is_suffix = not is_title and re.search(rf"\.{words[at]}\b", part.lower())
    if len(words) == 1 or has_twin or is_suffix or (not is_title and not after and tuple(before) in stems):
        return split
    if split == "train" or any(_SPLITS.get(word) == "train" for word in words):
        return "train"
    if not is_text:
        return split if has_training and len(words) == 2 else _DOUBTFUL
    if not is_title and not after and words[at] in ("val", "valid", "eval"):
        return split
    looks_like_a_split = (has_training and not is_markup) if after else "_" in part
    return _DOUBTFUL if len(words) == 2 and not is_title and looks_like_a_split else None


def _words(part: str) -> list[str]:
    """Those that tell one file's name from another's: no numbers, hashes or words such as "data"."""
    words = (word.lower() for word in _WORD.findall(_HELD_OUT.sub(r"\1out", _HASH.sub("", part))))
    return [glued[1] if (glued := _GLUED.fullmatch(word)) else word for word in words if word not in _FILLERS]
