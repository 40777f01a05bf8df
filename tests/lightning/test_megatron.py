"""Megatron-Core's GPTModel under the Trainer, from weights that Megatron saved to weights that it loads."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise.lightning import ShardwiseStrategy
from tests.checkpoint.test_megatron import megatron_save
from tests.lightning.support import plain_trainer, sharded_trainer
from tests.support.megatron import LENGTH, VOCAB, gpt, megatron_on_cpu, megatron_ranks, megatron_version
from tests.support.parity import sgd


@pytest.fixture(scope="module", params=["new", pytest.param("old", marks=pytest.mark.slow)])
def ranks(request):
    """Not the session's, into which Megatron must not be imported."""
    with megatron_ranks(request.param) as pool:
        yield pool


class Tuned(L.LightningModule):
    def __init__(self, seed, config=None):
        super().__init__()
        self.seed, self.config, self.module = seed, config, None

    def configure_model(self):
        if self.module is None:
            self.module = gpt(self.seed)

    def training_step(self, tokens):
        future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
        logits = self.module(tokens, torch.arange(LENGTH).expand(len(tokens), -1), future)
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    def configure_optimizers(self):
        return sgd(self.parameters())


def end_to_end(folder):
    tokens = torch.randint(VOCAB, (3, 4, LENGTH), generator=torch.Generator().manual_seed(0))
    with megatron_on_cpu():
        from megatron.core import dist_checkpointing, parallel_state
        from megatron.core.transformer import TransformerLayer

        megatron_save(folder / "base", {"model": gpt(0).sharded_state_dict()})
        plain = Tuned(0)
        plain_trainer(gradient_clip_val=1.0).fit(plain, DataLoader(tokens, None))
        for name, options, resume in [("a", {"weights": folder / "base"}, None), ("b", {}, folder / "base")]:
            parallel_state.destroy_model_parallel()  # The strategy has to set it up.
            strategy = ShardwiseStrategy(units=[TransformerLayer], ckpt_format="megatron", **options)
            trainer = sharded_trainer(strategy, gradient_clip_val=1.0, callbacks=[ModelCheckpoint(folder, name)])
            trainer.fit(Tuned(1), DataLoader(tokens[:, dist.get_rank() :: 2], None), ckpt_path=resume)
            assert parallel_state.get_data_parallel_world_size() == 2
            theirs = gpt(2)
            loaded = dist_checkpointing.load({"model": theirs.sharded_state_dict()}, folder / f"{name}.ckpt")
            theirs.load_state_dict(loaded["model"])
            assert loaded["global_step"] == 6
            torch.testing.assert_close(theirs.state_dict(), plain.module.state_dict())


def test_megatrons_weights_are_fine_tuned_and_go_back(ranks, tmp_path):
    ranks.run(2, end_to_end, tmp_path)


def refusals():
    message = "Megatron's parallel state has tensor_model_parallel_size=2"
    with megatron_on_cpu(tensor_parallel=2), pytest.raises(sw.ShardwiseError, match=message):
        sharded_trainer().fit(Tuned(0), [])
    with megatron_on_cpu():
        from megatron.core.transformer import TransformerConfig

        for name in ("tensor_model_parallel_size", "pipeline_model_parallel_size"):
            sizes = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2, name: 2}
            config = TransformerConfig(**sizes, pipeline_dtype=torch.float32)
            with pytest.raises(sw.ShardwiseError, match=f"The TransformerConfig of Tuned has {name}=2"):
                sharded_trainer().fit(Tuned(0, config), [])
        if megatron_version() >= (0, 19):
            config = TransformerConfig(num_layers=2, hidden_size=8, num_attention_heads=2)
            config.gtp_weight_remat_size = 2  # To derive it from the public option takes Transformer Engine.
            with pytest.raises(sw.ShardwiseError, match="has gtp_weight_remat_size=2"):
                sharded_trainer().fit(Tuned(0, config), [])


def test_tensor_and_pipeline_parallelism_are_refused(ranks):
    ranks.run(2, refusals)
