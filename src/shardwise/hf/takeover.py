"""Turn a live Trainer into a sharded one."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import transformers
from torch import Tensor, nn

from shardwise.checkpoint.live import require_equal_ignored
from shardwise.comm import init, world
from shardwise.engine import ShardedTensor, data_rank, join, options_of, read_full, require_loadable, sharded_state
from shardwise.errors import ShardwiseError
from shardwise.hf.accelerator import adapt
from shardwise.hf.accelerator_setup import check_options
from shardwise.hf.out_of_memory import Restarts
from shardwise.hf.position import CONTEXT_RANKS
from shardwise.hf.preemption import SaveOnSignal
from shardwise.hf.refusals import check_class, check_setup
from shardwise.hf.sharding import has_shards, shard_for, values_for
from shardwise.hf.trainer import NEEDS_ONE_FOLDER, ShardedTrainer, moving_reference, needs_sidecar
from shardwise.weights.wrappers import is_transformers_model, unwrap


def take_over(trainer: Any, options: dict[str, Any]) -> None:
    """Nothing is changed before all ranks have passed the checks, but for those that need the sharded model."""
    check_class(trainer)
    check_options(options)
    init()
    with world().raise_on_all_ranks():
        check_setup(trainer, options_of(unwrap(trainer.model)) | options)
    _shard_models(trainer, options)
    trainer._why_unsaveable = _check_saving(trainer)

    # Last among the subclasses, so that their own methods still run, and reach ours through super().
    own = type(trainer)
    bases = (ShardedTrainer,) if own is transformers.Trainer else (own, ShardedTrainer)
    trainer.__class__ = type(own.__name__, bases, {"__module__": own.__module__})
    trainer.place_model_on_device = False
    _adapt_accelerator(trainer)
    if (sharers := world().size // data_rank(trainer.model)[1]) > 1:
        setattr(trainer.args, CONTEXT_RANKS, sharers)

    # These go around the subclasses' methods, which need not call super().
    _wrap(trainer, "evaluation_loop", _join_after_each_batch)
    _wrap(trainer, "call_model_init", partial(_make_then_shard, options))
    _wrap(trainer, "create_accelerator_and_postprocess", _create_then_adapt)  # Each trial of a search makes one.
    if trainer.args.auto_find_batch_size:
        restarts = Restarts()
        _wrap(trainer, "training_step", restarts.step)
        _wrap(trainer, "_inner_training_loop", restarts.train)
    if trainer.args.enable_jit_checkpoint:
        trainer.add_callback(SaveOnSignal(trainer))
    if hasattr(trainer, "_generate_single_turn") and not getattr(trainer, "tools", None):  # Tools add uneven turns.
        _wrap(trainer, "_generate_single_turn", _run_then_join)
    if (generation := getattr(trainer, "vllm_generation", None)) is not None:
        _wrap(generation, "_iter_named_params", _full_weights)


def _wrap(owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, method, partial(wrapper, owner, getattr(owner, method)))


def _shard_models(trainer: Any, options: dict[str, Any]) -> None:
    """A model that is sharded already keeps the options that are not given."""
    model, reference = unwrap(trainer.model), getattr(trainer, "ref_model", None)
    reference = unwrap(reference) if isinstance(reference, nn.Module) and not has_shards(reference) else None
    own = options | values_for(model, options) if reference is not None and has_shards(model) else options
    shard_for(trainer.accelerator, model, {"device": trainer.args.device} | options_of(model) | own)
    if reference is not None:
        # Frozen weights get no masters. But a reference that is mixed with the model must be cut just as that is.
        trained = {name for name, param in model.named_parameters() if param.requires_grad}
        for name, param in reference.named_parameters():
            param.requires_grad_(moving_reference(trainer) is not None and name in trained)
        _shard_like(trainer, reference, options)


def _shard_like(trainer: Any, other: nn.Module, given: dict[str, Any]) -> None:
    """With the options of the trainer's model. Where those name its parts, they stand for the same parts of `other`."""
    model = unwrap(trainer.model)
    options = given | options_of(model) | values_for(other, given)
    if is_unit := options_of(model).get("units"):
        units = {name for name, module in model.named_modules() if is_unit(module)}
        options["units"] = [module for name, module in other.named_modules() if name in units] or None
    ignored = sharded_state(model).ignored
    options["ignore"] = [tensor for name, tensor in other.state_dict(keep_vars=True).items() if name in ignored]
    shard_for(trainer.accelerator, other, options)


def _make_then_shard(
    options: dict[str, Any], trainer: Any, inner: Callable[..., nn.Module], /, *args: Any, **kwargs: Any
) -> nn.Module:
    model = inner(*args, **kwargs)
    if not has_shards(model):
        _shard_like(trainer, unwrap(model), options)
    return model


def _check_saving(trainer: Any) -> str | None:
    """Collective. Why the Trainer cannot save this model, if that is so. It is an error if checkpoints are due."""
    saves = trainer.args.save_strategy != "no"
    if saves and trainer.args.save_on_each_node and needs_sidecar(trainer):
        raise ShardwiseError(NEEDS_ONE_FOLDER)
    why = "The Trainer saves one model for all. Leave it out of ignore=, or use save_strategy='no' and shardwise.save."
    try:
        require_equal_ignored(world(), [sharded_state(trainer.model)], why, frozen=world().size > 1)
        if is_transformers_model(model := unwrap(trainer.model)):
            require_loadable(model)
    except ShardwiseError as error:
        if saves:
            raise
        return str(error)
    return None


def _create_then_adapt(trainer: Any, inner: Callable[[], None]) -> None:
    inner()
    _adapt_accelerator(trainer)


def _adapt_accelerator(trainer: Any) -> None:
    adapt(trainer.accelerator)
    if has_shards(trainer.model):
        trainer.accelerator.note_groups(trainer.model)
    # The Trainer has bound the plain Accelerator's method, which its first evaluation would use.
    by_object = trainer.args.eval_use_gather_object
    trainer.gather_function = partial(trainer.accelerator.gather_for_metrics, use_gather_object=by_object)


def _full_weights(generation: Any, inner: Callable[[], Iterable[tuple[str, Tensor]]]) -> Iterator[tuple[str, Tensor]]:
    """TRL hands these to vLLM, which needs each one's own memory."""
    for name, weight in inner():
        is_whole = not isinstance(weight, ShardedTensor)
        yield name, weight if is_whole else read_full(weight).to(generation.accelerator.device)


def _join_after_each_batch(trainer: Any, loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Only within the loop, since elsewhere one rank may call `prediction_step` alone."""
    step = trainer.prediction_step
    _wrap(trainer, "prediction_step", _run_then_join)
    try:
        return loop(*args, **kwargs)
    finally:
        trainer.prediction_step = step


def _run_then_join(trainer: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The Trainer gathers the results next. A rank that is still generating would have to read shards by itself."""
    results = inner(*args, **kwargs)
    join(trainer.model)
    return results
