"""Giving sharded parameters another dtype, while they stay the same objects."""

from shardwise.engine.spec.precision import master_dtype
from shardwise.engine.storage.flat import FlatParam, ShardedParam, set_data
from shardwise.engine.tensor.sharded import ShardedTensor, make_wrapper


def promote(flat: FlatParam) -> None:
    """Give frozen weights the masters that they need to be trained."""
    if not flat.is_trained:
        frozen_dtype, flat.master_dtype, flat.is_trained = flat.master_dtype, master_dtype(flat.master_dtype), True
        if flat.master_dtype != frozen_dtype or flat.needs_residual:
            flat.store(flat.master())
            for param in flat.params:
                retype(param)


def retype(param: ShardedParam) -> None:
    """Give a parameter that is sharded already the layout, dtype and device that `param` has now."""
    retyped = make_wrapper(ShardedTensor, param.spec, param.shape, param.flat.master_dtype, param.context.device)
    set_data(param.parameter, retyped)
    vars(param.parameter).update(vars(retyped))
