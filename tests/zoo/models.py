"""Real architectures, tiny and with random weights, and a batch for each.

Libraries are imported where they are used, as each rank pays for an import the first time.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

VOCABULARY = 61
IMAGE_TOKEN = VOCABULARY - 1

_STACK = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 2}
_DECODER = _STACK | {"vocab_size": VOCABULARY, "num_key_value_heads": 1, "max_position_embeddings": 64}
_VISION = _STACK | {"image_size": 8, "patch_size": 4}


def reseed(*key):
    """Fix the batch and the dropout that come next, so that one process can repeat any rank's work."""
    torch.manual_seed(zlib.crc32(repr(key).encode()))


def tokens(*shape):
    return torch.randint(3, IMAGE_TOKEN, shape)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_DECODER, tie_word_embeddings=True))


def bert():
    config = transformers.BertConfig(**_STACK, vocab_size=VOCABULARY, max_position_embeddings=16)
    return transformers.BertForMaskedLM(config)


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=22, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


def mixtral():
    config = transformers.MixtralConfig(
        **_DECODER | {"intermediate_size": 24}, num_local_experts=5, num_experts_per_tok=2, output_router_logits=True
    )
    return transformers.MixtralForCausalLM(config)


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**_VISION, num_labels=3))


def whisper():
    sides = {"layers": 2, "attention_heads": 2, "ffn_dim": 22}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
        vocab_size=VOCABULARY,
        d_model=16,
        num_mel_bins=6,
        max_source_positions=5,
        max_target_positions=16,
    )
    return transformers.WhisperForConditionalGeneration(config)


def llava():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**_VISION),
        text_config=transformers.LlamaConfig(**_DECODER),
        image_token_id=IMAGE_TOKEN,
        image_seq_length=4,
    )
    return transformers.LlavaForConditionalGeneration(config)


def with_lora(model):
    import peft

    # By default the second factor starts at zero, and then the first has no gradient to compare.
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def lora():
    return with_lora(llama())


def wan():
    import diffusers

    return diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=3,
        out_channels=3,
        text_dim=10,
        freq_dim=16,
        ffn_dim=22,
        num_layers=2,
        rope_max_seq_len=8,
    )


def causal_loss(model, rank):
    ids = tokens(2, 5 + rank)
    return model(input_ids=ids, labels=ids).loss


def paired_loss(model, rank):
    ids = tokens(2, 5 + rank)
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return model(input_ids=ids, attention_mask=mask, labels=tokens(*ids.shape)).loss


def image_loss(model, rank):
    return model(pixel_values=torch.randn(1 + rank, 3, 8, 8), labels=torch.randint(3, (1 + rank,))).loss


def speech_loss(model, rank):
    return model(input_features=torch.randn(2, 6, 10), labels=tokens(2, 4 + rank)).loss


def captioning_loss(model, rank, *, has_image=True):
    ids, image = tokens(2, 7 + rank), None
    if has_image:
        ids[0, 1:5], image = IMAGE_TOKEN, torch.randn(1, 3, 8, 8)
    return model(input_ids=ids, pixel_values=image, labels=ids).loss


def video_loss(model, rank, *, dtype=torch.float32, timestep=999.0):
    video, text = torch.randn(1, 3, 1 + rank, 4, 4), torch.randn(1, 3, 10)
    predicted = model(video.to(dtype), torch.tensor([timestep]), text.to(dtype)).sample
    return (predicted.float() - torch.randn_like(video)).square().mean()


@dataclass(frozen=True)
class Specimen:
    build: Callable
    loss: Callable
    stacks: tuple[str, ...] = ()
    """The lists of repeated blocks."""

    def work(self, model, rank, step, **options):
        """One rank's forward and backward, in the form that `check_training` takes."""
        reseed(rank, step)
        loss = self.loss(model, rank, **options)
        loss.backward()
        return loss.detach()


ZOO = {
    "llama": Specimen(llama, causal_loss, ("model.layers",)),
    "bert": Specimen(bert, paired_loss, ("bert.encoder.layer",)),
    "t5": Specimen(t5, paired_loss, ("encoder.block", "decoder.block")),
    "mixtral": Specimen(mixtral, causal_loss, ("model.layers",)),
    "vit": Specimen(vit, image_loss, ("vit.layers",)),
    "whisper": Specimen(whisper, speech_loss, ("model.encoder.layers", "model.decoder.layers")),
    "llava": Specimen(llava, captioning_loss, ("model.vision_tower.encoder.layers", "model.language_model.layers")),
    "lora": Specimen(lora, causal_loss, ("base_model.model.model.layers",)),
    "wan": Specimen(wan, video_loss, ("blocks",)),
}
