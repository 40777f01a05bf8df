"""What a Megatron checkpoint has beside tensors: `metadata.json`, which names the back end, and the *common state*.

Up to megatron-core 0.18 the common state is the file `common.pt`. From 0.19 on it is an item, but the file is still
read. We write only the file, as a strict load in an older version would refuse the item.
"""

import io
import json
import re
import zipfile
from typing import Any

import torch

from shardwise.checkpoint.formats.dcp.store import Store
from shardwise.checkpoint.formats.megatron.optimizer import common_entries
from shardwise.checkpoint.formats.stand_ins import as_plain, stand_in
from shardwise.checkpoint.schema import plain
from shardwise.checkpoint.schema.contents import MODEL, OPTIMIZER, Plain
from shardwise.checkpoint.storage.disk import blaming
from shardwise.errors import CheckpointError, DamagedError

BACKENDS, COMMON = "metadata.json", "common.pt"
COMMON_ITEM = "common_state/shard_0_1"

_TORCH_DIST = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
# What Megatron-LM and NeMo put there beside plain data: arguments, configs, enums, paths and generator states.
# None of it is imported. Each class gets a stand-in that only records what it is given.
_STOOD_IN_FOR = re.compile(
    r"(megatron|nemo|lightning|pytorch_lightning|lightning_fabric|transformer_engine)\..+"
    r"|argparse\.Namespace|types\.SimpleNamespace|signal\.Signals|datetime\.(datetime|timedelta)|_io\.BytesIO"
    r"|pathlib\.(_local\.)?(Pure)?PosixPath|numpy\.(ndarray|dtype|_?core\.multiarray\.(_reconstruct|scalar))"
    r"|torch\.nn\.(functional|init)\.\w+|torch\._C\._nn\.gelu|functools\.partial|builtins\.frozenset"
)


def small_files(data: Plain) -> dict[str, bytes]:
    """Megatron merges `common.pt` into the state dict that it loads, so it holds no more than Megatron would put."""
    common = {key: value for key, value in data.extra.items() if key != MODEL} if isinstance(data.extra, dict) else {}
    if OPTIMIZER in data.optimizers:
        common |= common_entries(data)
    return {BACKENDS: json.dumps(_TORCH_DIST).encode(), COMMON: plain.dumps(common)}


def check_backend(store: Store) -> None:
    try:
        backend = json.loads(store.read_file(BACKENDS))["sharded_backend"]
    except (ValueError, TypeError, KeyError) as error:
        raise DamagedError(f"{store.folder / BACKENDS} is damaged: {error!r}. Use another checkpoint.") from error
    if backend != "torch_dist":
        raise CheckpointError(f"{store.folder} has Megatron's {backend!r} format. Save it as 'torch_dist'.")


def read_common(store: Store) -> dict[Any, Any]:
    # The item comes first: a file beside it is left over from a checkpoint that this one overwrote.
    if COMMON_ITEM in store.index.values:
        source = f"{COMMON_ITEM} in {store.folder}"
        shards = _decode(store.read_value(COMMON_ITEM), source)
        common = shards[0] if isinstance(shards, list) and len(shards) == 1 else None
    else:
        source = str(store.folder / COMMON)
        common = _decode(store.read_file(COMMON), source)
    if not isinstance(common, dict):
        raise CheckpointError(f"{source} does not hold a dict. Use another checkpoint.")
    return common


def _decode(data: bytes, source: str) -> Any:
    with blaming(source):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise ValueError("it is compressed, which torch.save never does")
            if any(member.CRC for member in archive.infolist()) and archive.testzip():
                raise ValueError("its CRC is wrong")
        needed = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
    with torch.serialization.safe_globals([(stand_in(name), name) for name in needed if _STOOD_IN_FOR.fullmatch(name)]):
        return as_plain(plain.loads(data, source))
