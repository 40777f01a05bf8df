"""diffusers' transformers, split by their own plans, against one process."""

from functools import partial

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

import shardwise as sw
from tests.context.support import check_pass, on, split, tokens_seen_by
from tests.context.test_mixing import Beside, ByPlace, Convolution


def wan(**changes):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 3, "out_channels": 3, "num_layers": 2}
    return diffusers.WanTransformer3DModel(**sizes, text_dim=10, freq_dim=16, ffn_dim=22, **changes)


def wan_inputs(noise, frames=5, per_token=False):
    timestep = noise(2, frames * 7).abs() * 100 if per_token else torch.tensor([3, 500])
    return {"hidden_states": noise(2, 3, frames, 2, 14), "timestep": timestep, "encoder_hidden_states": noise(2, 4, 10)}


def flux():
    sizes = {
        "in_channels": 4,
        "num_layers": 1,
        "num_single_layers": 1,
        "attention_head_dim": 8,
        "num_attention_heads": 3,
    }
    return diffusers.FluxTransformer2DModel(
        **sizes, joint_attention_dim=10, pooled_projection_dim=6, axes_dims_rope=(2, 2, 4)
    )


def flux_inputs(noise):
    ids = {"img_ids": noise(19, 3), "txt_ids": noise(7, 3), "timestep": torch.tensor([0.2, 0.7])}
    return {
        "hidden_states": noise(2, 19, 4),
        "encoder_hidden_states": noise(2, 7, 10),
        "pooled_projections": noise(2, 6),
    } | ids


def qwen():
    sizes = {"in_channels": 4, "out_channels": 1, "num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 3}
    return diffusers.QwenImageTransformer2DModel(**sizes, joint_attention_dim=10, axes_dims_rope=(2, 2, 4))


def text_with_padding(noise, name):
    return {"encoder_hidden_states": noise(2, 7, 10), name: torch.arange(7) < torch.tensor([[7], [2]])}


def qwen_inputs(noise):
    image = {"hidden_states": noise(2, 25, 4), "img_shapes": [[(1, 5, 5)]] * 2, "timestep": torch.tensor([0.2, 0.7])}
    return image | text_with_padding(noise, "encoder_hidden_states_mask")


def ltx():
    sizes = {"in_channels": 4, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 6, "num_layers": 2}
    return diffusers.LTXVideoTransformer3DModel(**sizes, cross_attention_dim=12, caption_channels=10)


def ltx_inputs(noise):
    video = {
        "hidden_states": noise(2, 25, 4),
        "num_frames": 1,
        "height": 5,
        "width": 5,
        "timestep": torch.tensor([3, 9]),
    }
    return video | text_with_padding(noise, "encoder_attention_mask")


def checkpointed_wan():
    model = wan()
    model.enable_gradient_checkpointing()
    return model


MODELS = {
    "wan": (wan, wan_inputs, {}),
    "wan with a timestep for each token": (wan, partial(wan_inputs, per_token=True), {"recompute": True}),
    "wan, checkpointed and tiled": (checkpointed_wan, wan_inputs, {"tile_tokens": 8}),
    "flux": (flux, flux_inputs, {}),
    "qwen-image": (qwen, qwen_inputs, {}),
    "ltx": (ltx, ltx_inputs, {}),
}


def seeded(build):
    torch.manual_seed(0)
    return build()


def batch_of(inputs, seed=0):
    return inputs(partial(torch.randn, generator=torch.Generator().manual_seed(seed)))


def denoising_loss(model, inputs):
    sample = model(**inputs).sample
    assert type(sample) is torch.Tensor
    return F.mse_loss(sample, inputs["hidden_states"])


def check_model(name, context):
    build, inputs, options = MODELS[name]
    plain, model = seeded(build), split(seeded(build), context, **options)
    with tokens_seen_by(model.proj_out) as seen:
        check_pass(model, plain, partial(batch_of, inputs), denoising_loss)
    assert seen[0] <= 35 // context + 1 and seen[0] < 19
    with torch.no_grad():
        expected = plain.eval()(**batch_of(inputs)).sample
        torch.testing.assert_close(model.eval()(**on(sw.init(), batch_of(inputs))).sample.cpu(), expected)


@pytest.mark.parametrize(
    ("size", "context", "names"),
    [(2, 2, ["wan"]), (3, 3, list(MODELS)), pytest.param(4, 2, ["wan", "flux"], marks=pytest.mark.slow)],
)
def test_training_and_inference_match_one_process(ranks, size, context, names):
    for name in names:
        ranks.run(size, check_model, name, context)


def check_few_tokens():
    plain, model = seeded(wan), split(seeded(wan))
    for tokens in (2, 3, 4):

        def inputs(noise, tokens=tokens):
            return wan_inputs(noise) | {"hidden_states": noise(2, 3, tokens, 2, 2)}

        check_pass(model, plain, partial(batch_of, inputs), denoising_loss)


def test_fewer_tokens_than_ranks(ranks):
    ranks.run(3, check_few_tokens)


class OwnProcessor(WanAttnProcessor):
    def __call__(self, attention, hidden, *_):
        return F.scaled_dot_product_attention(attention.to_q(hidden), hidden, hidden)


def check_refusals():
    model = seeded(wan)
    model.blocks[1].ffn = Beside(model.blocks[1].ffn, Convolution())
    with pytest.raises(sw.ShardwiseError, match=r"blocks\.1\.ffn\.branch \(Convolution\) mixes tokens"):
        split(model)(**batch_of(wan_inputs))
    model = split(seeded(wan))
    model(**batch_of(wan_inputs))
    model.blocks[1].attn1.set_processor(OwnProcessor())
    with pytest.raises(sw.ShardwiseError, match=r"blocks\.1\.attn1 \(WanAttention\) mixes tokens"):
        model(**batch_of(wan_inputs))
    model = seeded(flux)
    model.transformer_blocks[0].ff = torch.nn.Sequential(model.transformer_blocks[0].ff, ByPlace())
    with pytest.raises(sw.ShardwiseError, match="gives other results than the whole sequence"):
        split(model)(**batch_of(flux_inputs))
    model = split(seeded(flux))
    model(**batch_of(flux_inputs))
    with pytest.raises(sw.ShardwiseError, match="does not cover these inputs"):
        model(**batch_of(flux_inputs), controlnet_block_samples=[torch.ones(2, 19, 24)])
    model.enable_cache(diffusers.FirstBlockCacheConfig())
    with pytest.raises(sw.ShardwiseError, match="Leave out enable_cache"):
        model(**batch_of(flux_inputs))
    with pytest.raises(sw.ShardwiseError, match="DiTTransformer2DModel has no _cp_plan"):
        split(diffusers.DiTTransformer2DModel(num_attention_heads=1, attention_head_dim=8, num_layers=1, sample_size=4))
    with pytest.raises(sw.ShardwiseError, match=r"checksum.*seed whatever is random"):
        split(seeded(wan))(**batch_of(wan_inputs, seed=torch.distributed.get_rank()))


def test_what_a_plan_does_not_cover_is_refused(ranks):
    ranks.run(2, check_refusals)
