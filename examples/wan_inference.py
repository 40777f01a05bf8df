"""Make videos with a Wan 2.1 pipeline whose models need not fit one device. Each rank makes one, from its own seed.

shardwise run --nproc 2 examples/wan_inference.py "A cat walks on the grass"

With `--context 2`, each two ranks make one video together, and split its tokens between them.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from diffusers.utils import export_to_gif, numpy_to_pil
from transformers import AutoConfig, AutoModelForTextEncoding

import shardwise as sw


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers", help="a hub name or a folder")
    parser.add_argument("--out", type=Path, default=Path("runs/wan"), help="where the videos go")
    parser.add_argument("--height", type=int, default=480, help="in pixels")
    parser.add_argument("--width", type=int, default=832, help="in pixels")
    parser.add_argument("--frames", type=int, default=33, help="one more than a multiple of 4")
    parser.add_argument("--steps", type=int, default=30, help="of denoising")
    parser.add_argument("--seed", type=int, default=0, help="of the first video; each further one adds 1")
    parser.add_argument("--context", type=int, default=1, help="ranks that make one video together")
    return parser.parse_args(argv)


def sharded_text_encoder(model: str) -> torch.nn.Module:
    config = AutoConfig.from_pretrained(model, subfolder="text_encoder")
    with torch.device("meta"):  # No memory yet. Each rank then reads only its own part of the files.
        encoder = AutoModelForTextEncoding.from_config(config, dtype=torch.bfloat16)
    # Frozen before shard, so that it gets no fp32 masters.
    return sw.shard(encoder.requires_grad_(False).eval(), weights=sw.Weights(model, subfolder="text_encoder"))


def sharded_transformer(model: str, context: int) -> torch.nn.Module:
    config = WanTransformer3DModel.load_config(model, subfolder="transformer")
    with torch.device("meta"):
        transformer = WanTransformer3DModel.from_config(config).bfloat16()
    weights, parallel = sw.Weights(model, subfolder="transformer"), sw.Parallel(context=context)
    # The shards rest on the host, and the device has only the block that runs and the next.
    return sw.shard(transformer.requires_grad_(False).eval(), weights=weights, parallel=parallel, offload=True)


@torch.no_grad()
def generate(args: argparse.Namespace) -> np.ndarray:
    """This rank's video: frames, height, width and colours from 0 to 1."""
    device = sw.init()
    vae = AutoencoderKLWan.from_pretrained(args.model, subfolder="vae").to(device)  # Small, so each rank has its own.
    pipeline = WanPipeline.from_pretrained(args.model, vae=vae, text_encoder=None, transformer=None)
    pipeline.set_progress_bar_config(disable=dist.get_rank() > 0)

    pipeline.text_encoder = sharded_text_encoder(args.model)
    wanted, unwanted = pipeline.encode_prompt(args.prompt, max_sequence_length=512, device=device)
    sw.free(pipeline.text_encoder)
    pipeline.text_encoder = None

    pipeline.transformer = sharded_transformer(args.model, args.context)
    video, _ = sw.data_rank(pipeline.transformer)  # Ranks that share a video must draw the same noise.
    return pipeline(
        prompt_embeds=wanted,
        negative_prompt_embeds=unwanted,
        height=args.height,
        width=args.width,
        num_frames=args.frames,
        num_inference_steps=args.steps,
        generator=torch.Generator().manual_seed(args.seed + video),
    ).frames[0]


def save(video: np.ndarray, folder: Path, number: int) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    return export_to_gif(numpy_to_pil(video), str(folder / f"video-{number}.gif"), fps=16)


if __name__ == "__main__":
    arguments = parse()
    frames = generate(arguments)
    number, place_in_group = divmod(dist.get_rank(), arguments.context)
    if place_in_group == 0:
        print(save(frames, arguments.out, number))
