"""The errors that Shardwise raises."""

import errno
import shlex
from importlib.util import find_spec

REQUIREMENTS = {
    "accelerate": "accelerate",
    "aiohttp": "aiohttp>=3.10",
    "bitsandbytes": "bitsandbytes>=0.51",
    "botocore": "botocore>=1.36",
    "chardet": "chardet>=7.8",
    "datasets": "datasets",
    "huggingface_hub": "huggingface-hub",
    "lightning": "lightning>=2.6",
    "matplotlib": "matplotlib",
    "mlflow": "mlflow-skinny",
    "obstore": "obstore>=0.12",
    "peft": "peft",
    "tensorboard": "tensorboard",
    "tqdm": "tqdm",
    "transformers": "transformers>=5.6",
    "vllm": "vllm>=0.32",
    "wandb": "wandb",
    "xopen": "xopen[zstd]>=2",
    "yaml": "pyyaml",
}
"""What installs each optional module, as pyproject.toml has it."""


class ShardwiseError(RuntimeError):
    """The root of our errors. The message names the cause and the cure."""

    @staticmethod
    def advice(cause: Exception) -> str:
        """What to add to the message of a `cause` that is reported as this class of error."""
        return ""


class CheckpointError(ShardwiseError):
    """Anything wrong with a checkpoint or an export."""

    @staticmethod
    def advice(cause: Exception) -> str:
        is_full = isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        return ". Make room: the old files are deleted only once the new ones are whole." if is_full else ""


class DamagedError(CheckpointError):
    """The files are not as they were saved, so trying again cannot help. Only this lets a resume pass them over."""


class ConflictError(CheckpointError):
    """Another job has written to the same place in a bucket first, so this one has written nothing."""


class CorruptionError(ShardwiseError):
    """A checksum has shown a flipped bit in some rank's weights or optimizer state. All ranks raise it."""

    def __init__(self, cause: str, cure: str = "") -> None:
        super().__init__(f"{cause} {cure}".strip())
        self.cause = cause


class RemoteRankError(ShardwiseError):
    """Another rank has failed. The message is that rank's."""


def subclasses_of(error: type[ShardwiseError]) -> list[type[ShardwiseError]]:
    """Only those of this module, so that the list is the same on every rank."""
    return [kind for kind in globals().values() if isinstance(kind, type) and issubclass(kind, error)]


def install_command(*modules: str) -> str:
    """It never names Shardwise, which is not on PyPI: a package of that name there would be a stranger's."""
    return shlex.join(["pip", "install", *(REQUIREMENTS[module] for module in modules)])


def require_extra(extra: str, *modules: str) -> None:
    """Raise, with the command that mends it, unless all of `modules` are installed."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise ShardwiseError(f"This needs {', '.join(missing)}, of the {extra} extra. Run: {install_command(*missing)}")
