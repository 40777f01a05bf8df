"""Checkpoints at a URL. Lightning's own callbacks reach it through s3fs."""

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from s3fs import S3FileSystem

from shardwise.lightning import ShardwiseStrategy
from tests.lightning.support import Regression, assert_same, own, sharded_trainer, trained_plainly
from tests.lightning.test_checkpoints import Scored
from tests.support.buckets import with_variables


def keep_best(url, format, background):
    S3FileSystem.clear_instance_cache()  # One from an earlier test would have that test's endpoint.
    saver = ModelCheckpoint(url, "{epoch}", monitor="score", save_top_k=2, save_last=True)
    strategy = ShardwiseStrategy(ckpt_format=format, ckpt_async_save=background)
    module, trainer = Scored(adam=True), sharded_trainer(strategy, callbacks=[saver], max_epochs=4)
    trainer.fit(module, own(), own(6))
    trainer.test(ckpt_path="best", dataloaders=own(), verbose=False)
    assert_same(module, trained_plainly(Regression(adam=True), max_epochs=2))

    module = Regression(seed=9, adam=True)
    trainer = sharded_trainer(callbacks=[ModelCheckpoint(url, save_top_k=0)], max_epochs=5)
    trainer.fit(module, own(), ckpt_path="last")
    assert trainer.global_step == 20 and trainer.ckpt_path == f"{url}/last.ckpt"
    assert_same(module, trained_plainly(Regression(adam=True), max_epochs=5))


@pytest.mark.parametrize(("format", "background"), [("lightning", False), ("native", True)])
def test_top_k_and_last_and_a_resume(ranks, bucket, format, background):
    ranks.run(2, with_variables, bucket.variables, keep_best, bucket.url("run"), format, background)
    assert {key.split("/")[1] for key in bucket.objects()} == {"epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"}
