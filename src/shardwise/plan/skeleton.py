"""The model that a config describes, on the meta device, as `shardwise train` would have it."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from shardwise.context_parallel import why_unsplittable
from shardwise.engine import Precision, feed_forward_layers, plan_units, quantized_parameters
from shardwise.errors import ShardwiseError
from shardwise.launch.console import describe, say
from shardwise.model_parallel import find_experts, why_undividable
from shardwise.plan.activations import Activations, Microbatch, estimate, measure
from shardwise.plan.footprint import Layouts
from shardwise.plan.parts import parts_of
from shardwise.plan.request import Request
from shardwise.train.balancing import experts_per_token
from shardwise.train.causality import check_causal
from shardwise.train.pretrained import add_lora
from shardwise.train.settings import Settings
from shardwise.train.train_state import DTYPES
from shardwise.weights.hub import Snapshot
from shardwise.weights.matching import kept_in_fp32
from shardwise.weights.meta import replace_data

# Building takes time for each layer, so a mistyped depth would look like a hang.
_MOST_LAYERS = 2000
_SHORT_TRACE = 64


class Skeleton:
    """Of `request`, only the dtypes, the LoRA rank and `quantize` count. No weights are read or downloaded."""

    def __init__(self, config: Any, request: Request) -> None:
        self.config = config
        self._model = model = _build(copy.deepcopy(config), request.settings)
        self.parameters = sum(param.numel() for param in model.parameters())
        self.trainable = sum(param.numel() for param in model.parameters() if param.requires_grad)
        self.precision = Precision(compute=DTYPES[request.precision], reduce=DTYPES[request.reduce_dtype])
        self._plans = plan_units(model, None, 0)
        quantized = quantized_parameters(model) if request.quantize else []
        self.quantized = sum(param.numel() for param in quantized)
        self._quantized, self._parts = quantized, cache(partial(parts_of, model, self._plans))
        self.layouts = cache(self._lay_out)
        experts: list[Any] = list(find_experts(model).values())
        can_deal = bool(experts) and why_undividable(model, expert=2) is None
        self.most_experts = min(each.num_experts for each in experts) if can_deal else 1
        """The largest size that an expert group can have."""
        unused = 1 - experts_per_token(config.get_text_config()) / self.most_experts if can_deal else 0
        self.active = self.parameters - unused * sum(weight.numel() for each in experts for weight in each.parameters())
        """The parameters that one token goes through."""
        self.can_tile, self.can_split = bool(feed_forward_layers(model)), _splits_every_block(model)
        self._compute = self.precision.compute_dtypes(model)
        self._sizes = cache(partial(measure, model, self._plans, self._compute))
        self.activations = cache(self._estimate)

    def can_divide(self, tensor: int) -> bool:
        return why_undividable(self._model, tensor=tensor, divides_vocabulary=False) is None

    def _lay_out(self, tensor: int, expert: int) -> Layouts:
        return Layouts(
            self._model, self._plans, self.precision, self._quantized, self._parts(tensor, expert).partitions
        )

    def _estimate(self, microbatch: Microbatch) -> Activations:
        # Split attention keeps nothing of length x length, so a short trace tells all.
        rows = max(1, microbatch.rows // microbatch.tensor)
        shape = (rows, microbatch.length) if microbatch.context == 1 else (1, _SHORT_TRACE)
        sizes, parts = self._sizes(shape, microbatch.context == 1), self._parts(microbatch.tensor, microbatch.expert)
        return estimate(self._model, self._plans, self._compute, sizes, microbatch, parts)


def _splits_every_block(model: Any) -> bool:
    """The probe that a run makes needs weights. So this goes by what the model says of itself."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    is_attention = kinds <= {"full_attention", "sliding_attention"} and model._supports_attention_backend
    has_convolution = any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
    return is_attention and not has_convolution and why_unsplittable(model) is None


def read_config(request: Request) -> Any:
    """`request.model` is a hub name, a folder or a config file."""
    name = os.path.expanduser(request.model)
    with _explaining_failure(name):
        config = transformers.AutoConfig.from_pretrained(_config_file(name, request.revision), trust_remote_code=False)
        check_causal(name, config)
        layers = getattr(config.get_text_config(), "num_hidden_layers", 1)
        if not 0 < layers <= _MOST_LAYERS:
            raise ShardwiseError(f"{name} gives {layers} layers. Its config must give from 1 to {_MOST_LAYERS}.")
    if getattr(config, "quantization_config", None):
        say(f"{name} is quantized. The figures are for the same model with ordinary weights, or with --quantize's.")
    return config


def _build(config: Any, settings: Settings) -> Any:
    dtype = torch.float32 if settings.precision == "fp32" else config.dtype or torch.float32
    with _explaining_failure(settings.model), torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        for tensor in kept_in_fp32(model):
            replace_data(tensor, tensor.float())
        return (add_lora(model, settings) if settings.lora_rank else model).train()


@contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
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
