"""Train a tiny LightningModule on two sharded ranks: python examples/lightning_fit.py [OUT]

It also runs under `torchrun --nproc-per-node 2` and `shardwise run --nproc 2`. A second run resumes the first.
"""

import sys

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from shardwise.lightning import DataSampler, ShardwiseStrategy


class Counter(L.LightningModule):
    """Learns which number comes next. Nothing in it is about sharding."""

    def __init__(self, numbers: int = 20, width: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()
        blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(3))
        self.layers = nn.Sequential(nn.Embedding(numbers, width), *blocks, nn.Linear(width, numbers))

    def training_step(self, numbers: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(numbers), (numbers + 1) % self.hparams.numbers)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


if __name__ == "__main__":
    out = sys.argv[1] if len(sys.argv) > 1 else "runs/lightning"
    L.seed_everything(0)
    trainer = L.Trainer(
        strategy=ShardwiseStrategy(data_sampler=DataSampler(global_batch_size=32, micro_batch_size=8)),
        devices=2,
        max_epochs=3,
        gradient_clip_val=1.0,
        callbacks=[ModelCheckpoint(out, save_last="link")],
        logger=False,
    )
    trainer.fit(Counter(), DataLoader(torch.arange(320) % 20, shuffle=True), ckpt_path="last")
    trainer.print(f"Finished at step {trainer.global_step}. The checkpoint is {out}/last.ckpt")
