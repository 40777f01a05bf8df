"""`Rollout`."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
from torch import nn
from torch.optim import Optimizer

from shardwise.checkpoint.live import require_equal_ignored
from shardwise.engine import offloaded, sharded_state, sync_point
from shardwise.errors import ShardwiseError
from shardwise.rollout import batches, probe
from shardwise.rollout.engines import EngineLease, choose_engine
from shardwise.rollout.group import EngineGroup
from shardwise.rollout.phases import Cost, log, measured
from shardwise.rollout.protocol import Completion, Sampling
from shardwise.rollout.randomness import SeedStream, preserving_generators
from shardwise.rollout.requests import check_answer, checked_prompts, checked_sampling, checked_seeds, whole_number
from shardwise.rollout.trainer import Trainer
from shardwise.rollout.transfer import send


class Rollout:
    """A context in which an inference engine has the model's current weights. Enter it again after each step.

    Every rank of the model makes one, and enters it. Inside, the model is in eval mode, and torch's generators are
    on the group's stream.

    Args:
        engine: None for the embedded one, a `vllm.LLM`, or anything that implements `shardwise.rollout.Engine`.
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
        tp: int | None = None,
        seed: int = 0,
        verify: bool = True,
        tolerance: float | None = None,
        offload: bool = False,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        keep_weights: bool = True,
    ) -> None:
        self._trainer = Trainer(model)
        sync_point(model, f"Rollout(tp={tp}, verify={verify}, offload={offload})")
        with self._trainer.host_group.raise_on_all_ranks():
            if optimizer is not None and not offload:
                raise ShardwiseError("Rollout needs the optimizer only to offload its state. Pass offload=True too.")
            if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance > 0):
                raise ShardwiseError(f"tolerance is a positive number or None, not {tolerance!r}.")
            self._stream = SeedStream(whole_number("seed", seed, least=0))
            self._lease: EngineLease = choose_engine(
                self._trainer, engine, None if tp is None else whole_number("tp", tp)
            )
            self.engine = self._lease.engine
            self._require_asleep()
            self.engine.sleep(keep_weights=keep_weights)
            self._lease.empty()
        self.tp = self.engine.tp
        self._require_one_model()
        self.transfers = 0
        """How often the weights have been sent."""
        self.version = 0
        """Of the weights that were last sent."""
        self.costs: dict[str, Cost] = {}
        """Time and memory, by phase, since the last entry."""
        self._verify, self._tolerance, self._keep_weights = verify, tolerance, keep_weights
        self._offload, self._optimizer = offload, optimizer
        self._exits: ExitStack | None = None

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
            self._update(self._expect(), wake=False)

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
        with self._agreeing("generate"):
            self._require_current()
            vocabulary = self._trainer.vocabulary
            own = checked_prompts(prompts, vocabulary)
            own_seeds = checked_seeds(seeds, len(own))
            sampling = checked_sampling(
                vocabulary,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                n=n,
                top_p=top_p,
                top_k=top_k,
                stop_token_ids=self._trainer.end_tokens if stop_token_ids is None else stop_token_ids,
            )
        group = self._group()
        asked, options, drawn, chosen = zip(
            *group.host_group.exchange([own, asdict(sampling), self._stream.next_seed(group), own_seeds]), strict=True
        )
        with self._raise_on_all_ranks():
            if differing := [key for key in options[0] if any(each[key] != options[0][key] for each in options)]:
                raise ShardwiseError(
                    f"The ranks of a group generate together, and passed different {differing[0]}: "
                    f"{[each[differing[0]] for each in options]}. Pass the same on each."
                )
            joined = [prompt for each in asked for prompt in each]
            prompt_seeds = tuple(seed for each in chosen for seed in each or ())
            if len(prompt_seeds) not in (0, len(joined)):
                raise ShardwiseError("The ranks of a group generate together. Pass seeds on all of them, or on none.")
        sampling = replace(sampling, seed=drawn[0], prompt_seeds=prompt_seeds)
        with measured(self.costs, "generate", group.device):
            completions = self._ask(joined, sampling) if joined else []
        first = sum(map(len, asked[: group.rank]))
        mine = completions[first * sampling.n : (first + len(own)) * sampling.n]
        return [replace(each, prompt_index=each.prompt_index - first, version=self.version) for each in mine]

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

    def _open(self, *, counts: bool) -> ExitStack:
        self._require_asleep()
        trainer = self._trainer
        sync_point(trainer.module, "entering a Rollout")
        self.costs = {}
        with ExitStack() as exits:
            exits.enter_context(trainer.evaluating())
            with preserving_generators(trainer.device):
                expected = self._expect()
                if self._offload:
                    with self._phase("offload"):
                        exits.enter_context(offloaded(trainer.module, self._optimizer))
                self._lease.is_awake = True
                exits.callback(self._sleep)
                self._update(expected, wake=True)
            if counts:
                exits.enter_context(self._stream.entered(self._group()))
            return exits.pop_all()

    def _expect(self) -> probe.Probe | None:
        if not self._verify:
            return None
        with self._phase("probe trainer"):
            return probe.Probe(self._trainer)

    def _update(self, expected: probe.Probe | None, *, wake: bool) -> None:
        trainer, lease, host_group = self._trainer, self._lease, self._trainer.host_group
        version = self._version()
        is_stale = not lease.holds(version) or not trainer.counts_every_change()
        # Alone in its group, a rank may have generated less often. Catching up keeps one state for all.
        own = np.array([is_stale, self._stream.calls], np.int64)
        is_stale, self._stream.calls = host_group.combine(own, np.maximum, "to enter a Rollout").tolist()
        lease.empty()  # Until all has gone well.
        self._group()  # Its ranks connect now, before any can fail alone.
        with host_group.raise_on_all_ranks():
            converter = lease.converter()
            if wake:
                with self._phase("wake weights"):
                    trainer.return_cached_memory()
                    self.engine.wake_weights()
        if is_stale:
            self._require_one_model()
            with self._phase("transfer"):
                send(trainer, converter, self.engine, verify=self._verify)
            self.transfers += 1
            self.version += 1
        else:
            log.info("transfer: skipped, as nothing has changed")
        with host_group.raise_on_all_ranks(), self._phase("wake cache"):
            trainer.return_cached_memory()
            self.engine.wake_cache()
        if expected is not None:
            # A rank that fails within its group's forward must not wait here for those that it has left in there.
            with self._phase("probe engine"), host_group.raise_on_all_ranks() if self.tp == 1 else nullcontext():
                completions = self.engine.generate(expected.prompts, probe.SAMPLING)
            with host_group.raise_on_all_ranks():
                check_answer(completions, len(expected.prompts), probe.SAMPLING.n)
                expected.check(completions, self.engine.dtype, self._tolerance)
        lease.fill(version)

    def _sleep(self) -> None:
        self._lease.is_awake = False
        if not self._keep_weights:
            self._lease.empty()
        with self._phase("sleep"), preserving_generators(self._trainer.device):
            self.engine.sleep(keep_weights=self._keep_weights)
            self._trainer.return_cached_memory()

    def _version(self) -> Hashable:
        host_group = self._trainer.host_group
        return self._trainer.version(), host_group.ranks, host_group.rank

    def _require_asleep(self) -> None:
        if self._lease.is_awake:
            raise ShardwiseError("This engine is already in a Rollout's context. Call sync() to update it there.")

    def _require_one_model(self) -> None:
        """Collective. A rank's engine gets that rank's ignored tensors, so a shared engine would have a mixture."""
        if self.tp > 1:
            states, why = [sharded_state(self._trainer.module)], f"With tp={self.tp}, ranks share one model. Use tp=1."
            require_equal_ignored(self._trainer.host_group, states, why, buffers=True, frozen=True)

    def _require_current(self) -> None:
        if self._exits is None:
            raise ShardwiseError("The engine is asleep. Call generate inside `with rollout:`.")
        if self._lease.is_empty or (self._verify and not self._lease.holds(self._version())):
            raise ShardwiseError(
                "The engine's weights are stale: the model has changed since the last sync, or that sync failed. "
                "Call rollout.sync() on every rank first."
            )

    def _ask(self, prompts: list[list[int]], sampling: Sampling) -> list[Completion]:
        completions = self.engine.generate(prompts, sampling)
        check_answer(completions, len(prompts), sampling.n)
        return completions

    def _group(self) -> EngineGroup:
        return EngineGroup(self._trainer, self.tp)

    def _phase(self, name: str) -> AbstractContextManager[None]:
        return measured(self.costs, name, self._trainer.device)

    def _raise_on_all_ranks(self) -> AbstractContextManager[None]:
        return self._trainer.host_group.raise_on_all_ranks() if self.tp > 1 else nullcontext()

    @contextmanager
    def _agreeing(self, call: str) -> Iterator[None]:
        """Before a group's collectives, its ranks serve any other that is still in the trainer's forward."""
        if self.tp > 1:
            sync_point(self._trainer.module, f"Rollout.{call}")
        with self._raise_on_all_ranks():
            yield
