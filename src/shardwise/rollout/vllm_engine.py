"""vLLM as an engine. It runs in this process, so it reads our tensors where they lie."""

import atexit
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm import SamplingParams
from vllm.distributed.parallel_state import get_tp_group

from shardwise.comm import HostGroup
from shardwise.errors import ShardwiseError
from shardwise.rollout.group import group_ranks
from shardwise.rollout.protocol import Completion, Sampling
from shardwise.rollout.vllm_reload import checked_reload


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
        reload = partial(self._llm.collective_rpc, "reload_weights", kwargs={"weights_iterator": weights})
        return checked_reload(self._model(), reload, is_quantized=self._model_config.quantization is not None)

    def weights(self) -> Iterable[Tensor]:
        return self._model().parameters()

    def own_part(self, name: str, tensor: Tensor) -> Tensor:
        """Right for `tp=1` only. With more, the checksums never match, and so every sync is probed."""
        return tensor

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

    def _model(self) -> nn.Module:
        return self._llm.apply_model(lambda model: model)[0]

    def _sleeping(self) -> set[str]:
        return self._llm.llm_engine.model_executor.sleeping_tags


def _shut_down(client: weakref.ref[Any]) -> None:
    if (alive := client()) is not None:
        alive.shutdown()
