import numpy as np
import tokenizers
import torch
import transformers
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from PIL import Image

from examples import wan_inference

PROMPT = "a cat walks"


def save_tiny_wan(folder):
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<unk>", *PROMPT.split()])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(0)
    text = transformers.UMT5Config(vocab_size=5, d_model=10, d_kv=4, d_ff=14, num_layers=2, num_heads=2)
    WanPipeline(
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>"),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
        transformer=WanTransformer3DModel(
            num_attention_heads=2, attention_head_dim=12, text_dim=10, freq_dim=16, ffn_dim=22, num_layers=3
        ),
    ).save_pretrained(folder)


def _wan(argv):
    args = wan_inference.parse(argv)
    video = wan_inference.generate(args)
    return video, wan_inference.save(video, args.out, torch.distributed.get_rank())


def test_wan_makes_the_videos_of_an_unsharded_pipeline(ranks, tmp_path):
    model = tmp_path / "wan"
    save_tiny_wan(model)
    options = f"--model {model} --out {tmp_path / 'out'} --height 32 --width 16 --frames 5 --steps 3 --seed 7"
    results = ranks.run(2, _wan, [PROMPT, *options.split()])

    vae = AutoencoderKLWan.from_pretrained(model, subfolder="vae")
    plain = WanPipeline.from_pretrained(model, vae=vae, dtype=torch.bfloat16)
    sizes = {"height": 32, "width": 16, "num_frames": 5, "num_inference_steps": 3}
    for seed, (video, path) in enumerate(results, 7):
        expected = plain(PROMPT, generator=torch.Generator().manual_seed(seed), **sizes).frames[0]
        np.testing.assert_array_equal(video, expected)
        with Image.open(path) as saved:
            assert (saved.n_frames, saved.size) == (5, (16, 32))
    assert not np.array_equal(results[0][0], results[1][0])
    other = plain("a cat", generator=torch.Generator().manual_seed(7), **sizes).frames[0]
    assert not np.array_equal(results[0][0], other)  # So the text encoder's output matters to the comparison.

    for video, _ in ranks.run(2, _wan, [PROMPT, *options.split(), "--context", "2"]):
        assert np.abs(video - results[0][0]).max() < np.abs(other - results[0][0]).max() / 4
