"""The oracle is a plain one-device Trainer that is given each global batch whole."""

import logging
import os
import warnings

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise as sw
from shardwise.lightning import ShardwiseStrategy
from tests.support.parity import Net, sgd

GLOBAL_BATCH = 6
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Pool(LightningEnvironment):
    """The test's ranks are running already."""

    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()

    def validate_settings(self, num_devices, num_nodes):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # Or Lightning gives each rank a share of the cores.


class Regression(L.LightningModule):
    """Knows nothing of sharding."""

    def __init__(self, seed=0, adam=False):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.net = Net(depth=2)
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return nn.functional.mse_loss(self.scale * self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("error", loss, sync_dist=True, batch_size=len(batch[0]))
        return loss

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01) if self.hparams.adam else sgd(self.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def samples(count=24):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(count, 5, generator=generator), torch.randn(count, 3, generator=generator))


def whole(count=24):
    return DataLoader(samples(count), GLOBAL_BATCH)


def own(count=24):
    """This rank's part of each of `whole`'s batches."""
    ranks = dist.get_world_size()
    return DataLoader(samples(count), GLOBAL_BATCH // ranks, sampler=range(dist.get_rank(), count, ranks))


def _hush():
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")


def plain_trainer(**options):
    _hush()
    defaults = {"max_epochs": 2, "enable_checkpointing": "callbacks" in options, "num_sanity_val_steps": 0}
    return L.Trainer(**QUIET | defaults | {"devices": 1} | options)


def sharded_trainer(strategy=None, plugins=(), **options):
    strategy = ShardwiseStrategy() if strategy is None else strategy
    options = {"use_distributed_sampler": False, "devices": dist.get_world_size()} | options
    return plain_trainer(strategy=strategy, plugins=[Pool(), *plugins], **options)


def sharded_fabric(strategy=None, accelerator="cpu", **options):
    _hush()
    strategy = ShardwiseStrategy() if strategy is None else strategy
    fabric = L.Fabric(
        accelerator=accelerator, devices=dist.get_world_size(), strategy=strategy, plugins=[Pool()], **options
    )
    fabric.launch()
    return fabric


def trained_plainly(module=None, **options):
    module = Regression() if module is None else module
    plain_trainer(**options).fit(module, whole())
    return module


def assert_same(module, plain, **tolerance):
    """Also that it is sharded."""
    assert all(sw.local(param) is not param for param in module.parameters())
    torch.testing.assert_close(sw.full_state_dict(module), dict(plain.state_dict()), **tolerance)


def assert_same_data(found, expected, where=""):
    """Two checkpoints, or parts of them."""
    assert type(found) is type(expected), where
    if isinstance(expected, dict):
        assert list(found) == list(expected), where
        for key in expected:
            assert_same_data(found[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same_data(*pair, f"{where}/{index}")
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, msg=lambda message: f"{where}: {message}")
    else:
        assert found == (pytest.approx(expected, rel=1e-5) if isinstance(expected, float) else expected), where
