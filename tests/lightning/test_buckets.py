"""Checkpoints at a URL. Lightning's own callbacks reach it through s3fs."""

import time

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from s3fs import S3FileSystem

import shardwise as sw
from shardwise.lightning import ShardwiseCheckpointIO, ShardwiseStrategy
from tests.lightning.support import Regression, assert_same, own, sharded_trainer, trained_plainly
from tests.lightning.test_checkpoints import Scored
from tests.support.buckets import with_variables


def keep_best(url, format, background):
    S3FileSystem.clear_instance_cache()  # One from an earlier test would have that test's endpoint.
    doubled = url.replace("/run", "//run")  # As joining a folder that ends in a slash gives.
    saver = ModelCheckpoint(doubled, "{epoch}", monitor="score", save_top_k=2, save_last=True)
    strategy = ShardwiseStrategy(ckpt_format=format, ckpt_async_save=background)
    module, trainer = Scored(adam=True), sharded_trainer(strategy, callbacks=[saver], max_epochs=4)
    trainer.fit(module, own(), own(6))
    trainer.test(ckpt_path="best", dataloaders=own(), verbose=False)
    assert_same(module, trained_plainly(Regression(adam=True), max_epochs=2))

    module = Regression(seed=9, adam=True)
    trainer = sharded_trainer(callbacks=[ModelCheckpoint(doubled, save_top_k=0)], max_epochs=5)
    trainer.fit(module, own(), ckpt_path="last")
    assert trainer.global_step == 20 and trainer.ckpt_path == f"{url}/last.ckpt"
    assert_same(module, trained_plainly(Regression(adam=True), max_epochs=5))


@pytest.mark.parametrize(("format", "background"), [("lightning", False), ("native", True)])
def test_top_k_and_last_and_a_resume(ranks, bucket, format, background):
    ranks.run(2, with_variables, bucket.variables, keep_best, bucket.url("run"), format, background)
    assert {key.split("/")[1] for key in bucket.objects()} == {"epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"}


def start_from(url):
    with torch.device("meta"):
        module = Regression()
    sharded_trainer(ShardwiseStrategy(weights=url)).validate(module, own(), verbose=False)
    assert_same(module, Regression())


def test_weights_may_be_a_checkpoint_or_an_export_in_a_bucket(ranks, bucket):
    sw.save(bucket.url("saved"), Regression())
    sw.export(bucket.url("exported"), Regression())
    for name in ("saved", "exported", "exported/model.safetensors"):
        ranks.run(2, with_variables, bucket.variables, start_from, bucket.url(name))


def keep_two_of_one_name(url):
    S3FileSystem.clear_instance_cache()
    saver = ModelCheckpoint(url, "model", monitor="score", save_top_k=2)
    strategy = ShardwiseStrategy(ckpt_format="dcp", ckpt_async_save=True)
    sharded_trainer(strategy, callbacks=[saver], max_epochs=2).fit(Scored(), own(), own(6))


def test_a_background_save_takes_its_name_before_lightning_chooses_the_next(ranks, bucket):
    slowly = iter([1])
    bucket.proxy.rule = lambda request: time.sleep(next(slowly, 0)) if request.is_conditional_put else None
    ranks.run(2, with_variables, bucket.variables, keep_two_of_one_name, bucket.url("run"))
    assert {key.split("/")[1] for key in bucket.objects()} == {"model.ckpt", "model-v1.ckpt"}
    assert not [key for key in bucket.objects() if "staging" in key]


def test_a_file_is_read_by_the_name_that_it_was_given_whoever_wrote_it(bucket):
    S3FileSystem.clear_instance_cache()
    plugin = ShardwiseCheckpointIO("lightning")
    plugin.save_checkpoint({"epoch": 1}, bucket.url("ours//last.ckpt"))
    bucket.put("theirs//last.ckpt", bucket.get("ours/last.ckpt"))
    for folder in ("ours", "theirs"):
        assert plugin.load_checkpoint(bucket.url(f"{folder}//last.ckpt")) == {"epoch": 1}
