"""Real architectures whose forward does something unusual to its own modules or weights."""

import numpy as np
import pytest
import torch
import transformers

import shardwise as sw
from tests.support.parity import check_training, twins
from tests.zoo.models import VOCABULARY, Specimen, causal_loss, mixtral, paired_loss, reseed, tokens


def _switch():
    """Its router assigns its own classifier again in each forward, and experts with no tokens are never called."""
    config = transformers.SwitchTransformersConfig(
        **dict.fromkeys(("num_layers", "num_decoder_layers", "num_heads"), 2),
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
        vocab_size=VOCABULARY,
        d_model=16,
        d_kv=8,
        d_ff=20,
        num_experts=12,
        decoder_start_token_id=0,
    )
    return transformers.SwitchTransformersForConditionalGeneration(config)


def _lora_on_experts():
    """PEFT parametrizes the experts' fused weight in each forward, and then undoes that."""
    import peft

    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    return peft.get_peft_model(mixtral(), config)


def _gemma3n():
    """Each training forward clamps a weight in place, to bounds that it is well within."""
    config = transformers.Gemma3nTextConfig(
        vocab_size=VOCABULARY,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size=16,
        hidden_size_per_layer_input=4,
        intermediate_size=22,
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        laurel_rank=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        activation_sparsity_pattern=[0.0] * 4,
    )
    return transformers.Gemma3nForCausalLM(config)


def _wav2vec2():
    """It has weight norm, and each rank drops other layers."""
    config = transformers.Wav2Vec2Config(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=22,
        num_hidden_layers=3,
        num_attention_heads=2,
        conv_dim=(8, 8),
        conv_stride=(2, 2),
        conv_kernel=(3, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        layerdrop=0.5,
        mask_time_length=2,
        ctc_loss_reduction="mean",
    )
    return transformers.Wav2Vec2ForCTC(config)


def _transcription_loss(model, rank):
    np.random.seed(rank)  # For its masks.
    return model(torch.randn(2, 90), labels=tokens(2, 3)).loss


def _autoencoder():
    """It is entered through `encode` and `decode`, and its own forward never runs."""
    import diffusers

    return diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)


def _reconstruction_loss(model, rank):
    image = torch.randn(1 + rank, 3, 4, 4)
    return (model.decode(model.encode(image).latent_dist.sample()).sample - image).square().mean()


ODDITIES = {
    "switch": Specimen(_switch, paired_loss),
    "lora-on-experts": Specimen(_lora_on_experts, causal_loss),
    "gemma3n": Specimen(_gemma3n, causal_loss),
    "wav2vec2": Specimen(_wav2vec2, _transcription_loss),
    "autoencoder": Specimen(_autoencoder, _reconstruction_loss),
}


def _train(name):
    check_training(ODDITIES[name].build, ODDITIES[name].work, steps=2)


@pytest.mark.parametrize("name", ODDITIES)
def test_training_matches_one_process(ranks, name):
    ranks.run(2, _train, name)


def _rwkv_evaluation():
    config = transformers.RwkvConfig(vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=3, rescale_every=1)
    plain, model = twins(lambda: transformers.RwkvForCausalLM(config).eval())
    reseed()
    ids = tokens(2, 5)
    with torch.no_grad():
        try:
            logits = model(ids).logits
        except sw.ShardwiseError as error:
            assert "in place" in str(error)
        else:
            torch.testing.assert_close(logits, plain(ids).logits)


def test_rwkv_which_rescales_its_blocks_for_evaluation_is_right_or_refused(ranks):
    ranks.run(2, _rwkv_evaluation)
