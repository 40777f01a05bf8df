"""The real megatron-core on CPU ranks."""

import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch

VOCAB, LENGTH = 37, 6


@contextmanager
def megatron_on_cpu(tensor_parallel=1, pipeline_parallel=1):
    """Set up Megatron's parallel state and redirect its CUDA calls; undo both, as the ranks are reused."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It lists the GPU libraries that it misses.
        from megatron.core import parallel_state

        tracker = SimpleNamespace(fork=nullcontext)
        with (
            mock.patch("torch.cuda.current_device", lambda: "cpu"),
            mock.patch("torch.cuda.synchronize", lambda: None),
            mock.patch("megatron.core.tensor_parallel.get_cuda_rng_tracker", lambda: tracker),
        ):
            parallel_state.initialize_model_parallel(tensor_parallel, pipeline_parallel)
            try:
                yield
            finally:
                parallel_state.destroy_model_parallel()


def gpt(seed, *, tied=False, layers=3, vocab=VOCAB, **options):
    """A GPTModel with no constant parameter, so that no two can be mixed up unnoticed."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=layers,
        hidden_size=12,
        ffn_hidden_size=10,
        num_attention_heads=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        **options,
    )
    spec = get_gpt_layer_local_spec(
        num_experts=config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization=config.normalization
    )
    model = GPTModel(config, spec, vocab, LENGTH, share_embeddings_and_output_weights=tied)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.3)
    return model


def logits(model, seed=0):
    tokens = torch.randint(VOCAB, (2, LENGTH), generator=torch.Generator().manual_seed(seed))
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return model(tokens, torch.arange(LENGTH).expand(2, -1), future)
