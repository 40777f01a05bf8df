"""A model file's names, as the `state_dict` of the bare model has them."""

import re
from typing import Any

from shardwise.checkpoint.formats.deepspeed.archive import Archive, Files

# torch.compile puts its part in every name. `checkpoint_wrapper` takes its own out of the `state_dict` alone, so the
# masters would otherwise be listed under other names than their weights.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


def model_archive(files: Files, name: str) -> Archive:
    archive = files.archive(name)
    with files.blaming(name):
        tree = archive.tree
        for key in tree.keys() & {"module", "frozen_param_shapes", "frozen_param_fragments"}:
            tree[key] = _by_bare_name(tree[key])
        if tree.get("param_shapes"):
            tree["param_shapes"] = list(map(_by_bare_name, tree["param_shapes"]))
        if tree.get("buffer_names"):
            tree["buffer_names"] = list(map(_bare, tree["buffer_names"]))
        if isinstance(shared := tree.get("shared_params"), dict):
            tree["shared_params"] = {_bare(alias): _bare(first) for alias, first in shared.items()}
    return archive


def _by_bare_name(entries: Any) -> Any:
    return {_bare(name): value for name, value in entries.items()} if isinstance(entries, dict) else entries


def _bare(name: Any) -> Any:
    return _WRAPPERS.sub("", name) if isinstance(name, str) else name
