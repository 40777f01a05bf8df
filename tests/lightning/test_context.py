"""Lightning deals its samples to context and tensor groups."""

import lightning as L
import pytest
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise.lightning import DataSampler, ShardwiseStrategy
from tests.context.support import batch, tiny
from tests.lightning.support import assert_same, plain_trainer, sharded_fabric, sharded_trainer
from tests.support.parity import sgd


class Language(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny("phi3")

    def training_step(self, ids):
        return self.model(input_ids=ids, labels=ids).loss

    def configure_optimizers(self):
        return sgd(self.parameters())


def loader(batch_size):
    return DataLoader(batch("plain", rows=8)["input_ids"], batch_size, shuffle=False)


def check(way, kind):
    plain, module, parallel = Language(), Language(), sw.Parallel(**{kind: 2})
    plain_trainer(max_epochs=1).fit(plain, loader(8 if way == "trainer" else 4))
    if way == "trainer":  # Its sampler shuffles, so one step has all samples.
        sharded_trainer(ShardwiseStrategy(parallel=parallel), use_distributed_sampler=True, max_epochs=1).fit(
            module, loader(4)
        )
    elif way == "data sampler":
        strategy = ShardwiseStrategy(
            parallel=parallel, data_sampler=DataSampler(global_batch_size=4, micro_batch_size=1)
        )
        sharded_trainer(strategy, max_epochs=1).fit(module, loader(1))
    else:
        fabric = sharded_fabric(ShardwiseStrategy(parallel=parallel))
        model, optimizer = fabric.setup(module.model, module.configure_optimizers())
        for ids in fabric.setup_dataloaders(loader(2)):
            fabric.backward(model(input_ids=ids, labels=ids).loss)
            optimizer.step()
            optimizer.zero_grad()
    assert_same(module, plain)


@pytest.mark.parametrize(
    ("way", "kind"), [("trainer", "context"), ("data sampler", "context"), ("fabric", "context"), ("trainer", "tensor")]
)
def test_training_matches_one_device(ranks, way, kind):
    ranks.run(4, check, way, kind)
