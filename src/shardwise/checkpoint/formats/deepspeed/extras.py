"""The plain data of a model file, and what Hugging Face's Trainer and Accelerate keep beside the tag's folder."""

import json
import warnings
from typing import Any

from shardwise.checkpoint.formats.deepspeed.archive import Archive, Files
from shardwise.checkpoint.formats.deepspeed.pickles import unknown_in
from shardwise.checkpoint.schema.contents import EXTRA_STATE, MODEL, Plain
from shardwise.object_store import AnyPath

# These describe the files, so they would be wrong in any other save. DeepSpeed merges `client_state` in among them.
_OF_THE_FORMAT = {
    "buffer_names",
    "checkpoint_parallel_dimensions",
    "dp_world_size",
    "frozen_param_fragments",
    "frozen_param_shapes",
    "module",
    "mp_world_size",
    "optimizer",
    "param_shapes",
    "shared_params",
    "sparse_tensor_module_names",
    "universal_checkpoint_info",
}
_NONE_IF_UNUSED = ("lr_scheduler", "data_sampler", "random_ltd")
_SCHEDULER_FILES = ("scheduler.pt", "scheduler.bin")


class Surroundings:
    """The folder above the tag's, if the Trainer or Accelerate made it for this one save."""

    def __init__(self, tag_folder: AnyPath) -> None:
        self._files, tag = Files(tag_folder.parent), tag_folder.name
        is_own = tag == "pytorch_model" or (self._files.folder / "trainer_state.json").is_file()
        self._names = {path.name for path in self._files.folder.iterdir()} if is_own else set()
        if "latest" in self._names and (self._files.folder / "latest").read_bytes().strip() != tag.encode():
            self._names = set()

    def json(self, name: str) -> Any:
        if name not in self._names:
            return None
        with self._files.blaming(name):
            return dict(json.loads((self._files.folder / name).read_bytes()))

    def entries(self) -> dict[str, Any]:
        found = {"trainer_state": state} if (state := self.json("trainer_state.json")) else {}
        if name := next((name for name in _SCHEDULER_FILES if name in self._names), None):
            try:
                archive = self._files.archive(name)
                found |= _readable(archive, {"lr_scheduler": archive.tree})
            finally:
                self._files.close()
        return found


def plain_of(model: Archive, first: Archive | None, surroundings: Surroundings) -> Plain:
    """`first` is rank 0's optimizer file."""
    entries = {key: value for key, value in model.tree.items() if key not in _OF_THE_FORMAT}
    entries = {key: value for key, value in entries.items() if value is not None or key not in _NONE_IF_UNUSED}
    extra = surroundings.entries() | _readable(model, entries)
    if first and (state := first.tree["optimizer_state_dict"]).get("dynamic_loss_scale"):
        extra = _readable(first, {"loss_scaler": state.get("loss_scaler")}) | extra
    objects = {key: value for key, value in extra.items() if isinstance(key, str) and isinstance(value, dict)}
    for key in ("ds_config", "trainer_state", "loss_scaler"):
        objects.pop(key, None)
    if "lr_scheduler" in objects:
        objects["lr_scheduler"] = _as_torch_scheduler(objects["lr_scheduler"])
        objects.setdefault("scheduler", objects["lr_scheduler"])
    own = {f"{MODEL}:{name}": value for name, value in model.tree["module"].items() if name.endswith(EXTRA_STATE)}
    return Plain(objects=objects | _readable(model, own), extra=extra)


def _as_torch_scheduler(state: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed's own schedules save only a count from -1. torch's would take that silently, and start from 0 again."""
    if state.keys() == {"last_batch_iteration"}:
        return state | {"last_epoch": state["last_batch_iteration"] + 1, "lr_lambdas": []}
    return state


def _readable(archive: Archive, entries: dict[Any, Any]) -> dict[Any, Any]:
    found = {}
    for key, value in entries.items():
        if unknown := unknown_in([key, value]):
            source = archive.files.folder / archive.name
            warnings.warn(
                f"{key!r} in {source} is left out: it needs {unknown}, so it is not plain data.", stacklevel=2
            )
        else:
            found[key] = archive.with_tensors(value)
    return found
