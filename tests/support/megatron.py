"""The real megatron-core on CPU ranks.

Import it only in ranks of their own: it adds to the classes that `torch.load(weights_only=True)` accepts, for good.
The new version also makes a pickled tensor name one of its functions, so those ranks must return no tensor.
"""

import os
import queue
import sys
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.forkserver import PRELOAD
from tests.support.pool import RankPool

WITH_MEGATRON = PRELOAD, "megatron.core.models.gpt"
NEW_MEGATRON = Path(os.environ.get("NEW_MEGATRON") or Path(sys.prefix, "megatron")).absolute()
"""The folder of a second version, beside the venv's own."""
VOCAB, LENGTH = 38, 6
_PREDICTION = "megatron.core.transformer.multi_token_prediction"
_STRATEGIES = "megatron.core.dist_checkpointing.strategies"


@contextmanager
def megatron_ranks(version):
    """Ranks with the "old" version, which is the venv's, or the "new" one."""
    if version == "new" and not (NEW_MEGATRON / "megatron").is_dir():
        pytest.skip(f"{NEW_MEGATRON} has no megatron-core; run `make install-megatron`")
    pool = RankPool({"old": WITH_MEGATRON, "new": (PRELOAD, "tests.support.new_megatron")}[version])
    try:
        yield pool
    finally:
        pool.close()


def megatron_version():
    from megatron.core import package_info

    return package_info.MAJOR, package_info.MINOR


@contextmanager
def megatron_on_cpu(tensor_parallel=1, pipeline_parallel=1, expert_parallel=1):
    """Set up Megatron's parallel state and redirect its CUDA calls; undo both, as the ranks are reused."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It lists the GPU libraries that it misses.
        from megatron.core import parallel_state

        tracker = SimpleNamespace(fork=nullcontext)
        with (
            torch.compiler.set_stance("force_eager"),  # It would compile its fused activations.
            mock.patch("torch.cuda.current_device", lambda: "cpu"),
            mock.patch("torch.cuda.synchronize", lambda: None),
            mock.patch("megatron.core.tensor_parallel.get_cuda_rng_tracker", lambda: tracker),
            # Its save would start a manager that outlives the rank.
            mock.patch(f"{_STRATEGIES}.filesystem_async._get_write_results_queue", queue.Queue)
            if megatron_version() < (0, 17)
            else nullcontext(),
            # Without Transformer Engine, the classes that the new version asks about are not there.
            mock.patch(f"{_PREDICTION}.is_inference_column_parallel_linear", lambda _: False, create=True),
        ):
            parallel_state.initialize_model_parallel(
                tensor_parallel, pipeline_parallel, expert_model_parallel_size=expert_parallel
            )
            try:
                yield
            finally:
                parallel_state.destroy_model_parallel()


def gpt(seed, *, tied=False, **options):
    """A GPTModel with no constant parameter, so that no two can be mixed up unnoticed."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=4,
        hidden_size=12,
        ffn_hidden_size=10,
        num_attention_heads=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        pipeline_dtype=torch.float32,
        moe_token_dispatcher_type="allgather",  # The other makes a CUDA stream.
        **options,
    )
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization=config.normalization)
    first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    parts = {"pre_process": first, "post_process": last, "share_embeddings_and_output_weights": tied}
    if config.mtp_num_layers:
        parts["mtp_block_spec"] = get_gpt_mtp_block_spec(config, spec, use_transformer_engine=False)
    model = GPTModel(config, spec, VOCAB, LENGTH, **parts)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.3)
    return model.to(config.params_dtype)


def logits(model, seed=0):
    tokens = torch.randint(VOCAB, (2, LENGTH), generator=torch.Generator().manual_seed(seed))
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return model(tokens, torch.arange(LENGTH).expand(2, -1), future)


@contextmanager
def optimizers_on_cpu():
    """Megatron's optimizers name the device outright, and know a parameter's dtype only by its CUDA type."""
    make, type_of = torch.tensor, torch.Tensor.type

    def tensor(*args, device=None, **kwargs):
        return make(*args, device="cpu" if device == "cuda" else device, **kwargs)

    def cuda_type(self, *args):
        return type_of(self, *args) if args else type_of(self).replace("torch.", "torch.cuda.")

    with (
        mock.patch("torch.tensor", tensor),
        mock.patch("torch.cuda.current_stream", torch.cpu.current_stream),
        mock.patch.object(torch.Tensor, "type", cuda_type),
        mock.patch.object(torch.Tensor, "cuda", lambda self: self),
    ):
        yield


def megatron_optimizer(model, *, lr, distributed=False, **options):
    """AdamW as Megatron-LM builds it, with its two groups. The model's dtype and `distributed` choose the class."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    settings = DistributedDataParallelConfig(use_distributed_optimizer=distributed)
    wrapped = DistributedDataParallel(model.config, settings, model)
    config = OptimizerConfig(
        lr=lr,
        weight_decay=0.1,
        clip_grad=0.0,
        bf16=model.config.bf16,
        params_dtype=model.config.params_dtype,
        use_distributed_optimizer=distributed,
        **options,
    )
    optimizer = get_megatron_optimizer(config, [wrapped])
    optimizer.wrapped_model = wrapped
    if distributed:
        _allow_torch_adamw(*optimizer.chained_optimizers)
    return optimizer


def megatron_scheduler(optimizer, steps):
    """A cosine from the config's `lr` to its `min_lr`."""
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    config = optimizer.config
    rate = {"init_lr": 0.0, "max_lr": config.lr, "min_lr": config.min_lr}
    decay = {"start_wd": config.weight_decay, "end_wd": config.weight_decay, "wd_incr_style": "constant"}
    lengths = {"lr_warmup_steps": 0, "lr_decay_steps": steps, "wd_incr_steps": steps}
    return OptimizerParamScheduler(optimizer, lr_decay_style="cosine", **rate, **decay, **lengths)


def megatron_step(optimizer, compute_loss):
    wrapped = optimizer.wrapped_model
    wrapped.zero_grad_buffer()
    optimizer.zero_grad()
    compute_loss().backward()
    wrapped.finish_grad_sync()
    # `step`, less the gradient's norm, which needs a GPU.
    assert not optimizer.prepare_grads()
    assert optimizer.step_with_ready_grads()


def _allow_torch_adamw(optimizer):
    """The distributed optimizer expects Apex's Adam. With torch's, it needs help in three places."""
    # It cannot describe its state before it has any. The gradients are zero.
    optimizer.prepare_grads()
    optimizer.optimizer.step()
    # It restores `step` from the groups, and then looks for it again among the tensors.
    get, put = optimizer._get_main_param_and_optimizer_states, optimizer._set_main_param_and_optimizer_states
    optimizer._set_main_param_and_optimizer_states = lambda p, tensors: put(p, tensors | {"step": get(p)["step"]})

    # It gives all parameters one tensor for `step`, to which torch would add 1 for each of them.
    def part_steps(inner):
        for state in inner.state.values():
            state["step"] = state["step"].clone()

    optimizer.optimizer.register_load_state_dict_post_hook(part_steps)
