"""The model that a config describes, on the meta device, as `shardwise train` would have it."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers

from shardwise.errors import ShardwiseError
from shardwise.launch.console import describe, say
from shardwise.train.causality import check_causal
from shardwise.train.pretrained import add_lora
from shardwise.train.settings import Settings
from shardwise.weights.hub import Snapshot
from shardwise.weights.matching import kept_in_fp32
from shardwise.weights.meta import replace_data

# Building takes time for each layer, so a mistyped depth would look like a hang.
_MOST_LAYERS = 2000


def build(settings: Settings, revision: str | None = None) -> Any:
    """`settings.model` is a hub name, a folder or a config file. No weights are read or downloaded."""
    name = os.path.expanduser(settings.model)
    try:
        config = transformers.AutoConfig.from_pretrained(_config_file(name, revision), trust_remote_code=False)
        check_causal(name, config)
        layers = getattr(config.get_text_config(), "num_hidden_layers", 1)
        if not 0 < layers <= _MOST_LAYERS:
            raise ShardwiseError(f"{name} gives {layers} layers. Its config must give from 1 to {_MOST_LAYERS}.")
        if getattr(config, "quantization_config", None):
            say(f"{name} is quantized. The figures are for the same model with ordinary weights.")
        dtype = torch.float32 if settings.precision == "fp32" else config.dtype or torch.float32
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
            for tensor in kept_in_fp32(model):
                replace_data(tensor, tensor.float())
            return (add_lora(model, settings) if settings.lora_rank else model).train()
    except ShardwiseError:
        raise
    except Exception as error:  # The hub client, the configs and the models share no root.
        cause = " ".join(describe(error).split())
        raise ShardwiseError(f"Cannot build a model from the config of {name}: {cause[:300]}") from error


def _config_file(name: str, revision: str | None) -> str:
    if revision is not None and os.path.exists(name):
        raise ShardwiseError(f"{name} is on this host, and only a hub name has revisions. Leave out --revision.")
    if os.path.isdir(name):
        if not Path(name, "config.json").is_file():
            raise ShardwiseError(f"{name} has no config.json.")
        return str(Path(name, "config.json"))
    if os.path.isfile(name):
        return name
    if not name or name.startswith((".", "/")) or name.endswith(".json") or name.count("/") > 1:
        raise ShardwiseError(f"There is no file or folder {name!r}. MODEL is one of those, or a name on the hub.")
    return str(Snapshot.of(name, revision).required("config.json"))
