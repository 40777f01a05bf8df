"""A user's program that never imports Shardwise. Arguments: a folder, and `plain`, `store` or `fail`."""

import atexit
import sys
from pathlib import Path

import lightning as L
import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


class Line(L.LightningModule):
    def __init__(self, fails=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.fails = torch.nn.Linear(4, 3), fails

    def training_step(self, batch):
        if self.fails and self.global_rank == 1:
            raise ValueError("no such column")
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(module, batch_size, **options):
    trainer = L.Trainer(accelerator="cpu", max_epochs=3, logger=False, enable_checkpointing=False, **options)
    if "store" in sys.argv:
        trainer.strategy.store = dist.FileStore(f"{sys.argv[1]}/store", 2)
    trainer.fit(module, DataLoader(torch.arange(32.0).view(8, 4).sin(), batch_size))
    return trainer


if __name__ == "__main__":
    folder, mode = Path(sys.argv[1]), sys.argv[2]
    # Exit handlers run last to first, so this one sees what the strategy's has left.
    atexit.register(lambda: print(f"group at exit: {dist.is_initialized()}"))
    trainer = fit(Line(mode == "fail"), 4, devices=2, strategy="shardwise")
    trainer.save_checkpoint(folder / "saved")
    listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    assert listening <= {"127.0.0.1"}, listening
    assert mode != "store" or trainer.strategy.store.num_keys() > 1
