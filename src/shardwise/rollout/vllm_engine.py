"""vLLM as an engine. It runs in this process, so it reads our tensors where they lie."""

import atexit
import warnings
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm import SamplingParams
from vllm.distributed.parallel_state import get_tp_group
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from shardwise.comm import HostGroup
from shardwise.errors import ShardwiseError
from shardwise.rollout.group import group_ranks
from shardwise.rollout.protocol import Completion, Sampling


class VllmEngine:
    def __init__(self, llm: Any, host_group: HostGroup) -> None:
        self._llm, config = llm, llm.llm_engine.vllm_config
        parallel, self._model_config = config.parallel_config, config.model_config
        if parallel.distributed_executor_backend != "external_launcher":
            raise ShardwiseError(
                'vLLM must run in these processes. Make it with distributed_executor_backend="external_launcher".'
            )
        if parallel.world_size != parallel.tensor_parallel_size:
            raise ShardwiseError(
                "Of vLLM's parallel sizes, only tensor_parallel_size can be above 1. Leave the others out: each group "
                "of ranks already has a copy of its own."
            )
        if self._model_config.logprobs_mode != "raw_logprobs":
            raise ShardwiseError(
                "Completions carry the model's own log-probabilities. Make vLLM without logprobs_mode."
            )
        self.tp: int = parallel.tensor_parallel_size
        self.dtype: torch.dtype = self._model_config.dtype
        theirs, ours = tuple(get_tp_group().ranks), group_ranks(host_group, self.tp)
        if theirs != ours:
            raise ShardwiseError(
                f"vLLM groups the ranks {theirs}, and the model's mesh {ours}. Shard over consecutive ranks, in order."
            )
        self._can_sleep = config.device_config.device_type == "cpu" or self._model_config.enable_sleep_mode
        if not self._can_sleep:
            warnings.warn("vLLM keeps its memory during training. Make it with enable_sleep_mode=True.", stacklevel=4)
        # vLLM's own hook would run after the one that destroys the process group, and fail on its groups within it.
        atexit.register(_shut_down, weakref.ref(llm.llm_engine.engine_core))

    def wake_weights(self) -> None:
        if "weights" in self._sleeping():
            self._llm.wake_up(["weights"])

    def load(self, weights: Iterator[tuple[str, Tensor]]) -> Collection[str]:
        (model,) = self._llm.apply_model(lambda model: model)
        check = _ReloadCheck(model, is_quantized=self._model_config.quantization is not None)
        # Its bare load_weights would write past the repacking that its kernels need, and this discards the result.
        vars(model)["load_weights"] = check.load_weights
        try:
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        finally:
            del vars(model)["load_weights"]
        if check.failure is not None:
            raise check.failure
        return check.unwritten

    def wake_cache(self) -> None:
        if self._llm.llm_engine.is_sleeping():
            self._llm.wake_up(None if self._sleeping() else ["scheduling"])
        if not self._llm.reset_prefix_cache(reset_running_requests=True):
            raise ShardwiseError("vLLM could not reset its prefix cache. Let its own requests finish before a sync.")
        self._llm.reset_mm_cache()
        self._llm.llm_engine.reset_encoder_cache()

    def generate(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[Completion]:
        if (longest := max(map(len, prompts))) >= self._model_config.max_model_len:
            raise ShardwiseError(
                f"A prompt has {longest} tokens, and vLLM's max_model_len is {self._model_config.max_model_len}. "
                "Cut the prompt, or raise that."
            )
        # A request for each completion, as vLLM itself makes of n, which it refuses when greedy.
        requests = [{"prompt_token_ids": prompt} for prompt in prompts for _ in range(sampling.n)]
        options = [
            SamplingParams(
                max_tokens=sampling.max_new_tokens,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k or 0,
                stop_token_ids=list(sampling.stop_token_ids),
                ignore_eos=True,
                seed=sampling.seed_of(row),
                logprobs=0,
                detokenize=False,
            )
            for row in range(len(requests))
        ]
        completions = []
        for row, result in enumerate(self._llm.generate(requests, options, use_tqdm=False)):
            (output,) = result.outputs
            if output.finish_reason not in ("stop", "length"):
                raise ShardwiseError(f"vLLM ended a completion with {output.finish_reason!r}. Its log says why.")
            tokens = list(output.token_ids)
            logprobs = [step[token].logprob for token, step in zip(tokens, output.logprobs, strict=True)]
            completions.append(Completion(tokens, logprobs, row // sampling.n, output.finish_reason))
        return completions

    def sleep(self, *, keep_weights: bool) -> None:
        if self._can_sleep:
            self._llm.sleep(level=1 if keep_weights else 2)

    def _sleeping(self) -> set[str]:
        return self._llm.llm_engine.model_executor.sleeping_tags


class _ReloadCheck:
    """Finds what one reload leaves out. vLLM only logs that, and counts a fused weight once any part has come."""

    def __init__(self, model: nn.Module, *, is_quantized: bool) -> None:
        self._model, self._is_quantized = model, is_quantized
        self._load_weights: Any = model.load_weights
        self._names: dict[Tensor, list[str]] = {}
        for name, param in model.named_parameters(remove_duplicate=False):
            self._names.setdefault(param, []).append(name)
        self.unwritten: set[str] = set()
        self.failure: Exception | None = None

    def load_weights(self, weights: Iterator[tuple[str, Tensor]]) -> Collection[str] | None:
        """vLLM calls this with its layers taken apart, and puts them together only if it returns."""
        try:
            loaded = self._load_weights(self._checking_ties(weights))
        except Exception as error:
            self.failure = error
            return None
        if loaded is not None:
            # A quantized layer computes its scales, so only its weight can be looked for.
            wanted = (names for names in self._names.values() if not self._is_quantized or names[0].endswith(".weight"))
            self.unwritten.update(
                names[0] for names in wanted if not any(_plain(name) in loaded or name in loaded for name in names)
            )
        for path, layer in self._model.named_modules():
            if not self._is_quantized and isinstance(layer, LinearBase) and get_layerwise_info(layer).can_load():
                self.unwritten.add(f"{path}.weight")  # It is still waiting for some of its elements.
        return loaded

    def _checking_ties(self, weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        ties = {name: names for names in self._names.values() if len(names) > 1 for name in names}
        seen: set[str] = set()
        previous = None
        for sent, tensor in weights:
            if (name := self._own_name(sent)) in ties:
                if seen.intersection(ties[name]) and tensor is not previous:
                    raise ShardwiseError(
                        f"vLLM keeps {' and '.join(ties[name])} as one tensor, and the trainer has two, as when LoRA "
                        "adapts one of them. Make vLLM with hf_overrides={'tie_word_embeddings': False} and "
                        "load_format='dummy'."
                    )
                seen.add(name)
            previous = tensor
            yield sent, tensor
        # A layer may keep a repacked copy of a tied weight, so each must get it. But one layer may have two paths.
        reached = set(map(self._layer_of, seen))
        self.unwritten.update(
            name for name in ties if seen.intersection(ties[name]) and self._layer_of(name) not in reached
        )

    def _layer_of(self, name: str) -> nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])

    def _own_name(self, name: str) -> str:
        """vLLM renames some families' weights, such as those of a language model that has towers beside it."""
        mapper = getattr(self._model, "hf_to_vllm_mapper", None)
        return (mapper and mapper.map_name(name)) or name


def _shut_down(client: weakref.ref[Any]) -> None:
    if (alive := client()) is not None:
        alive.shutdown()


def _plain(name: str) -> str:
    """Without what vLLM's own LoRA puts around a layer."""
    return name.replace(".base_layer.", ".")
