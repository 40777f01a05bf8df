"""Fine-tune twice, kill rank 0 in the middle of the second run, and plot one loss over the other.

`make demo-recovery` runs this.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from matplotlib.figure import Figure

OPTIONS = "--nproc 2 --copies 2 --keep 0 --batch-size 4 --lr 2e-4 --schedule linear"


def losses(run: Path) -> list[float]:
    metrics = run / "metrics.jsonl"
    return [json.loads(line)["loss"] for line in metrics.read_text().split("\n")[:-1]] if metrics.exists() else []


def train(args: argparse.Namespace, run: Path, *, kill_after: int | None = None) -> list[float]:
    shutil.rmtree(run, ignore_errors=True)
    argv = ["train", args.model, args.data, "--out", str(run), "--steps", str(args.steps), *OPTIONS.split()]
    print(f"$ shardwise {shlex.join(argv)}", flush=True)
    with subprocess.Popen([sys.executable, "-m", "shardwise", *argv]) as launcher:
        while kill_after is not None and launcher.poll() is None:
            if len(losses(run)) >= kill_after:
                children = psutil.Process(launcher.pid).children()
                victim = next(child for child in children if child.environ().get("RANK") == "0")
                print(f"$ kill -9 {victim.pid}  # Rank 0", flush=True)
                victim.kill()
                break
            time.sleep(0.01)
    if launcher.returncode:
        raise SystemExit(launcher.returncode)
    return losses(run)


def plot(calm: list[float], struck: list[float], kill_after: int, path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, steps = figure.subplots(), range(1, len(calm) + 1)
    axes.plot(steps, calm, linewidth=5, alpha=0.35, label="undisturbed")
    axes.plot(steps, struck, "o-", linewidth=1.2, markersize=4, label="rank 0 killed")
    axes.axvline(kill_after + 0.5, color="gray", linestyle="--", label="kill -9")
    axes.set(xlabel="step", ylabel="loss per token", xticks=steps[1::2])
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default=str(Path(__file__).with_name("sample-chat.jsonl")))
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--out", type=Path, default=Path("runs/recovery-demo"))
    args = parser.parse_args()
    if torch.cuda.device_count() == 1:  # Two ranks need two GPUs, or none.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    calm = train(args, args.out / "undisturbed")
    struck = train(args, args.out / "killed", kill_after=args.steps // 2)
    plot(calm, struck, args.steps // 2, args.out / "loss.png")
    gap = max(abs(one - other) for one, other in zip(calm, struck, strict=True))
    print(f"\nThe two losses differ by at most {gap:.1e} in any step. The plot is {args.out / 'loss.png'}.")


if __name__ == "__main__":
    main()
