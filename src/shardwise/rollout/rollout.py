"""`Rollout`."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import nn
from torch.optim import Optimizer

from shardwise.engine import sync_point
from shardwise.errors import ShardwiseError, require_extra
from shardwise.object_store import PathLike
from shardwise.rollout import batches
from shardwise.rollout.colocated import ColocatedEngine
from shardwise.rollout.group import EngineGroup
from shardwise.rollout.phases import Cost, Phases
from shardwise.rollout.protocol import Completion, Sampling
from shardwise.rollout.randomness import SeedStream, preserving_generators
from shardwise.rollout.requests import (
    checked_prompts,
    checked_sampling,
    checked_seeds,
    checked_urls,
    positive_number,
    whole_number,
)
from shardwise.rollout.trainer import Trainer

if TYPE_CHECKING:
    from shardwise.rollout.remote.drawing import Pending
    from shardwise.rollout.remote.engines import RemoteEngines


class Rollout:
    """A context in which an inference engine has the model's current weights. Enter it again after each step.

    Every rank of the model makes one, and enters it. Inside, the model is in eval mode, and torch's generators are
    on the group's stream.

    Args:
        engine: None for the embedded one, a `vllm.LLM`, anything that implements `shardwise.rollout.Engine`, or the
            URLs of vLLM servers.
        via: A folder or a bucket that the servers can read, for this job alone. The weights travel through it.
        max_staleness: By how many versions the servers' completions may be behind the trainer.
        api_key: The servers'. By default that in `VLLM_API_KEY`.
        timeout: How many seconds to wait while no server can be used.
        tp: How many consecutive ranks share one copy of the model. By default the engine's, or 1.
        verify: Raise unless every weight of the engine was replaced, and it computes what the trainer does.
        tolerance: For the mean difference of their log-probabilities. By default it goes by the dtype.
        offload: Move the model's shards and gradients, and `optimizer`'s state, to the host while inside.
        keep_weights: The sleeping engine keeps its weights on the host, so that unchanged ones are not sent again.
    """

    def __init__(
        self,
        model: nn.Module,
        engine: Any = None,
        *,
        via: PathLike | None = None,
        max_staleness: int = 0,
        api_key: str | None = None,
        timeout: float = 300.0,
        tp: int | None = None,
        seed: int = 0,
        verify: bool = True,
        tolerance: float | None = None,
        offload: bool = False,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        keep_weights: bool = True,
    ) -> None:
        trainer = self._trainer = Trainer(model)
        self._phases, self._verify = Phases(trainer), verify
        self._exits: ExitStack | None = None
        sync_point(model, f"Rollout(tp={tp}, verify={verify}, offload={offload}, max_staleness={max_staleness})")
        with trainer.host_group.raise_on_all_ranks():
            if optimizer is not None and not offload:
                raise ShardwiseError("Rollout needs the optimizer only to offload its state. Pass offload=True too.")
            self._stream = SeedStream(whole_number("seed", seed, least=0))
            tp = None if tp is None else whole_number("tp", tp)
            max_staleness = whole_number("max_staleness", max_staleness, least=0)
            tolerance = None if tolerance is None else positive_number("tolerance", tolerance)
            timeout = positive_number("timeout", timeout)
            if (urls := checked_urls(engine)) is not None:
                _check_for_servers(via, tp, offload)
            elif via is not None or max_staleness or api_key:
                raise ShardwiseError(
                    "via, max_staleness and api_key are for vLLM servers. Pass their URLs as the engine."
                )
        checks: dict[str, Any] = {"verify": verify, "tolerance": tolerance}
        self._engines: ColocatedEngine | RemoteEngines
        if urls is None or via is None:
            own: dict[str, Any] = {"tp": tp, "offload": offload, "optimizer": optimizer, "keep_weights": keep_weights}
            self._engines = ColocatedEngine(trainer, self._phases, engine, **own, **checks)
        else:
            from shardwise.rollout.remote import engines  # It needs an extra.

            own = {"via": via, "max_staleness": max_staleness, "api_key": api_key, "timeout": timeout}
            self._engines = engines.RemoteEngines(trainer, self._phases, urls, **own, **checks)
        self.engine: Any = self._engines.engine if isinstance(self._engines, ColocatedEngine) else self._engines
        self.tp = self._engines.tp

    @property
    def version(self) -> int:
        """Of the weights that were last sent. The first is 1."""
        return self._engines.version

    @property
    def transfers(self) -> int:
        """How often the weights have been sent."""
        return self._engines.transfers

    @property
    def costs(self) -> dict[str, Cost]:
        """Time and memory, by phase, since the last entry."""
        return self._phases.costs

    def __enter__(self) -> Self:
        self._exits = self._open(counts=True)
        return self

    def __exit__(self, *exception: Any) -> None:
        """No rank waits for another: this may be an exception on one of them."""
        exits, self._exits = self._exits, None
        if exits is not None:
            exits.__exit__(*exception)

    def sync(self) -> None:
        """Send the weights now, if they have changed. Collective. Outside the context, the engine sleeps on."""
        if self._exits is None:
            self._open(counts=False).close()
            return
        sync_point(self._trainer.module, "Rollout.sync")
        with self._trainer.evaluating(), preserving_generators(self._trainer.device):
            self._update(None)

    def generate(
        self,
        prompts: Iterable[Sequence[int]],
        *,
        max_new_tokens: int,
        temperature: float = 1.0,
        n: int = 1,
        top_p: float = 1.0,
        top_k: int | None = None,
        stop_token_ids: Iterable[int] | None = None,
        seeds: Iterable[int] | None = None,
    ) -> list[Completion]:
        """Return `n` completions for each of this rank's prompts, prompt by prompt.

        With `tp` above 1 every rank calls it, perhaps with no prompts, and a group's ranks pass equal options.

        Args:
            temperature: 0 is greedy.
            stop_token_ids: By default the model's end-of-sequence tokens.
            seeds: One for each prompt, in place of the stream's. Its draws then depend on no rank and no other prompt.
        """
        options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "n": n, "top_p": top_p, "top_k": top_k}
        joined, sampling, own = self._request(prompts, seeds, stop_token_ids, options)
        with self._phases.measure("generate"):
            completions = self._engines.generate(joined, sampling) if joined else []
        mine = completions[own.start * sampling.n : own.stop * sampling.n]
        return [replace(each, prompt_index=each.prompt_index - own.start) for each in mine]

    def submit(
        self,
        prompts: Iterable[Sequence[int]],
        *,
        max_new_tokens: int,
        temperature: float = 1.0,
        n: int = 1,
        top_p: float = 1.0,
        top_k: int | None = None,
        stop_token_ids: Iterable[int] | None = None,
        seeds: Iterable[int] | None = None,
    ) -> "Pending":
        """As `generate`, but the servers draw while the caller goes on. Its `result()` waits for them."""
        if isinstance(self._engines, ColocatedEngine):
            raise ShardwiseError(
                "An engine on the trainer's devices cannot work beside it. Call generate, or use servers."
            )
        options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "n": n, "top_p": top_p, "top_k": top_k}
        joined, sampling, _ = self._request(prompts, seeds, stop_token_ids, options)
        return self._engines.submit(joined, sampling)

    def close(self) -> None:
        """Let go of the servers, and delete the files in `via`. The end of the process does this too."""
        self._engines.close()

    def gather(self, batch: Any, *, pad_value: float | None = None) -> tuple[Any, list[int]]:
        """Join the rows of the group's batches, in the order of its ranks. Returns them, and how many each rank gave.

        Args:
            batch: A tensor, or dicts, lists and tuples of tensors with equally many rows. None counts as no rows.
            pad_value: Pad the other dimensions at their ends with this, if they differ by rank.
        """
        with self._agreeing("gather"):
            description = batches.describe(batch)
        group = self._group()
        descriptions = group.host_group.exchange(description)
        with self._raise_on_all_ranks():
            batches.agree(descriptions, pads=pad_value is not None)
        return batches.gather(group, batch, descriptions, pad_value)

    def split(self, batch: Any, counts: Sequence[int]) -> Any:
        """This rank's rows of a gathered batch, or of one with `n` rows for each of those. It needs no other rank."""
        if len(counts) != self.tp:
            raise ShardwiseError(f"counts is what gather returned, one for each of {self.tp} ranks, not {counts!r}.")
        return batches.split(batch, counts, self._trainer.host_group.rank % self.tp)

    def state_dict(self) -> dict[str, int]:
        """Where the generation streams are. It can be loaded at any world size and `tp`."""
        return asdict(self._stream)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._stream = SeedStream.from_state(state)

    def _request(
        self, prompts: Any, seeds: Any, stop_token_ids: Any, options: dict[str, Any]
    ) -> tuple[list[list[int]], Sampling, range]:
        """The whole group's prompts and options, and which of the prompts are this rank's."""
        with self._agreeing("generate"):
            self._require_current()
            vocabulary = self._trainer.vocabulary
            own = checked_prompts(prompts, vocabulary)
            own_seeds = checked_seeds(seeds, len(own))
            stops = self._trainer.end_tokens if stop_token_ids is None else stop_token_ids
            sampling = checked_sampling(vocabulary, stop_token_ids=stops, **options)
        group = self._group()
        asked, given, drawn, chosen = zip(
            *group.host_group.exchange([own, asdict(sampling), self._stream.next_seed(group), own_seeds]), strict=True
        )
        with self._raise_on_all_ranks():
            if differing := [key for key in given[0] if any(each[key] != given[0][key] for each in given)]:
                raise ShardwiseError(
                    f"The ranks of a group generate together, and passed different {differing[0]}: "
                    f"{[each[differing[0]] for each in given]}. Pass the same on each."
                )
            joined = [prompt for each in asked for prompt in each]
            prompt_seeds = tuple(seed for each in chosen for seed in each or ())
            if len(prompt_seeds) not in (0, len(joined)):
                raise ShardwiseError("The ranks of a group generate together. Pass seeds on all of them, or on none.")
        first = sum(map(len, asked[: group.rank]))
        return joined, replace(sampling, seed=drawn[0], prompt_seeds=prompt_seeds), range(first, first + len(own))

    def _open(self, *, counts: bool) -> ExitStack:
        self._engines.require_asleep()
        if self._exits is not None:
            raise ShardwiseError("This Rollout has been entered already. Call sync() to update its engine there.")
        trainer = self._trainer
        sync_point(trainer.module, "entering a Rollout")
        self._phases.costs = {}
        with ExitStack() as exits:
            exits.enter_context(trainer.evaluating())
            with preserving_generators(trainer.device):
                self._update(exits)
            if counts:
                exits.enter_context(self._stream.entered(self._group()))
            return exits.pop_all()

    def _update(self, exits: ExitStack | None) -> None:
        # Alone in its group, a rank may have generated less often. Catching up keeps one state for all.
        calls = np.array([self._stream.calls], np.int64)
        self._stream.calls = int(self._trainer.host_group.combine(calls, np.maximum, "to enter a Rollout")[0])
        self._engines.update(self._weights(), exits)

    def _weights(self) -> Hashable:
        """It differs whenever the engine needs a sync."""
        host_group = self._trainer.host_group
        return self._trainer.version(), host_group.ranks, host_group.rank

    def _require_current(self) -> None:
        if self._exits is None:
            raise ShardwiseError("The engine is asleep. Call generate inside `with rollout:`.")
        if not self._engines.is_synced or (self._verify and not self._engines.holds(self._weights())):
            raise ShardwiseError(
                "The engine's weights are stale: the model has changed since the last sync, or that sync failed. "
                "Call rollout.sync() on every rank first."
            )

    def _group(self) -> EngineGroup:
        return EngineGroup(self._trainer, self.tp)

    def _raise_on_all_ranks(self) -> AbstractContextManager[None]:
        return self._trainer.host_group.raise_on_all_ranks() if self.tp > 1 else nullcontext()

    @contextmanager
    def _agreeing(self, call: str) -> Iterator[None]:
        """Before a group's collectives, its ranks serve any other that is still in the trainer's forward."""
        if self.tp > 1:
            sync_point(self._trainer.module, f"Rollout.{call}")
        with self._raise_on_all_ranks():
            yield


def _check_for_servers(via: PathLike | None, tp: int | None, offload: bool) -> None:
    require_extra("train", "aiohttp")
    if not via:
        raise ShardwiseError(
            "Servers get the weights through files. Pass via=, a folder or a bucket that they can read."
        )
    if offload or tp not in (None, 1):
        raise ShardwiseError(
            "tp and offload are for an engine on the trainer's devices, so leave them out. A server has its own "
            "--tensor-parallel-size."
        )
