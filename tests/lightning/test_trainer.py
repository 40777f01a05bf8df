"""Training and evaluation under the Trainer, against a plain one-device Trainer."""

import copy

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
import transformers
from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise.lightning import ShardwiseStrategy
from tests.lightning.support import (
    Regression,
    assert_same,
    own,
    plain_trainer,
    samples,
    sharded_trainer,
    trained_plainly,
    whole,
)
from tests.support.parity import Block, Net, sgd


def fit_both(options, trainer_options, build=Regression):
    module = build()
    sharded_trainer(ShardwiseStrategy(**options), **trainer_options).fit(module, own())
    assert_same(module, trained_plainly(build(), **trainer_options))
    return sum(sw.local(param).numel() for param in module.parameters())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strategy": "grads", "units": [Block], "lockstep": True, "timeout": 60},
        {"strategy": "optimizer", "bucket_bytes": 4096, "prefetch": False},
        {"strategy": "none", "device": "cpu"},
        {"offload": True, "recompute": True, "overlap": False, "broadcast": False},
    ],
    ids=str,
)
def test_accumulation_and_norm_clipping_with_the_options_of_shard(ranks, options):
    # Four batches an epoch, so the last step has one.
    held = ranks.run(2, fit_both, options, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1})
    total = sum(param.numel() for param in Regression().parameters())
    assert sum(held) == total * (2 if options.get("strategy") == "none" else 1)


@pytest.mark.parametrize(("mesh", "copies"), [((3, 1), 3), ((1, 3), 1), ((3,), 1)])
def test_clipping_by_value_on_a_mesh_given_as_sizes(ranks, mesh, copies):
    held = ranks.run(3, fit_both, {"mesh": mesh}, {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"})
    assert sum(held) == copies * sum(param.numel() for param in Regression().parameters())


@pytest.mark.slow
def test_a_mesh_of_two_replicas_of_two_shards(ranks):
    held = ranks.run(4, on_four_ranks)
    assert sum(held) == 2 * sum(param.numel() for param in Regression().parameters())


def on_four_ranks():
    module, plain = Regression(), Regression()
    data = DataLoader(samples(), sampler=range(dist.get_rank(), 24, 4))
    sharded_trainer(ShardwiseStrategy(mesh=(2, 2)), gradient_clip_val=0.1).fit(module, data)
    plain_trainer(gradient_clip_val=0.1).fit(plain, DataLoader(samples(), 4))
    assert_same(module, plain)
    return sum(sw.local(param).numel() for param in module.parameters())


def evaluate():
    module, plain, trainer = Regression(), Regression(), sharded_trainer(use_distributed_sampler=True)
    for stage, name in (("validate", "val_loss"), ("test", "test_loss")):
        [expected] = getattr(plain_trainer(), stage)(plain, whole(), verbose=False)
        [found] = getattr(trainer, stage)(module, whole(), verbose=False)
        assert found == pytest.approx({"error": expected["error"], name: expected["error"]})
    # One rank has a batch more than the other.
    predictions = trainer.predict(module, DataLoader(samples(5), 2))
    expected = torch.cat(plain_trainer().predict(plain, whole(5)))
    torch.testing.assert_close(torch.cat(predictions), expected[dist.get_rank() :: 2])

    trainer = sharded_trainer(num_sanity_val_steps=1)
    trainer.fit(module, own(), own(12))
    assert_same(module, trained_plainly(plain))
    [expected] = plain_trainer().validate(plain, whole(12), verbose=False)
    assert trainer.callback_metrics["val_loss"] == pytest.approx(expected["error"])


def test_validate_test_and_predict_and_then_fit(ranks):
    ranks.run(2, evaluate)


class Adversaries(L.LightningModule):
    """Manual optimization, with the habits of such modules: toggling, clamping, and an average of the weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.maker, self.critic = Net(depth=2), nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1))
        self.average = copy.deepcopy(self.maker).requires_grad_(False)
        self.error = torchmetrics.MeanSquaredError(sync_on_compute=False)

    def training_step(self, batch):
        (x, real), (for_maker, for_critic) = batch, self.optimizers()
        with self.toggled_optimizer(for_critic):
            for_critic.zero_grad()
            self.manual_backward(self.critic(self.maker(x)).mean() - self.critic(real).mean())
            for_critic.step()
        for param in self.critic.parameters():
            param.data.clamp_(-0.4, 0.4)
        with self.toggled_optimizer(for_maker):
            for_maker.zero_grad()
            self.manual_backward(-self.critic(self.maker(x)).mean())
            self.clip_gradients(for_maker, 0.05, "norm")
            for_maker.step()
        with torch.no_grad():
            self.error.update(self.average(x), real)
            for average, param in zip(self.average.parameters(), self.maker.parameters(), strict=True):
                average.data = average.data * 0.9 + param.data * 0.1

    def configure_optimizers(self):
        return sgd(self.maker.parameters()), sgd(self.critic.parameters())


def test_manual_optimization_with_two_optimizers(ranks):
    ranks.run(2, fit_both, {}, {}, Adversaries)


class Diverging(Regression):
    def training_step(self, batch, batch_idx):
        """Rank 1 runs a forward more than rank 0."""
        ranks = [self.global_rank] if self.trainer.world_size == 2 else (0, 1)
        parts = [[part[rank :: len(ranks)] if len(ranks) == 2 else part for part in batch] for rank in ranks]
        return sum(self.loss(part) for rank, part in zip(ranks, parts, strict=True) for _ in range(rank + 1)) / len(
            ranks
        )


def test_logging_the_loss_does_not_hang_ranks_on_different_paths(ranks):
    ranks.run(2, fit_both, {"timeout": 20}, {}, Diverging)


class PartlyFrozen(Regression):
    def __init__(self):
        super().__init__()
        self.example_input_array = torch.zeros(2, 5)
        self.net.first.requires_grad_(False)
        self.register_buffer("shift", torch.full((5,), 0.3))

    def forward(self, x):
        return self.net(x + self.shift)


def with_the_defaults(folder):
    def options(name):
        stopping = EarlyStopping("error", min_delta=10.0, patience=1)
        extras = {"enable_progress_bar": True, "enable_model_summary": True, "num_sanity_val_steps": 2}
        return extras | {"logger": CSVLogger(folder, name), "callbacks": [stopping], "max_epochs": 9}

    module, plain, trainer = PartlyFrozen(), PartlyFrozen(), sharded_trainer(**options("ours"))
    trainer.fit(module, own(), own())
    plain_trainer(**options(f"plain{dist.get_rank()}")).fit(plain, whole(), whole())
    assert trainer.global_step == 8
    assert_same(module, plain)

    half, trainer = PartlyFrozen(), sharded_trainer(precision="bf16-true")
    expected = plain_trainer(precision="bf16-true").predict(plain, own())
    torch.testing.assert_close(
        trainer.predict(half, own(), ckpt_path=module.trainer.checkpoint_callback.best_model_path), expected
    )
    assert sw.local(half.net.first.weight).dtype == torch.bfloat16


def test_a_logger_a_summary_early_stopping_and_frozen_weights(ranks, tmp_path):
    ranks.run(2, with_the_defaults, tmp_path)
    assert "val_loss" in (tmp_path / "ours/version_0/metrics.csv").read_text()


class Deferred(Regression):
    def __init__(self, device):
        L.LightningModule.__init__(self)
        self.hparams.adam, self.scale, self.net, self.place = False, 1.0, None, device

    def configure_model(self):
        if self.net is None:
            with torch.device(self.place):
                self.net = Net(depth=2)


def from_meta():
    module, plain = Deferred("meta"), Deferred("cpu")
    sharded_trainer().validate(module, own(), verbose=False)
    plain.configure_model()
    plain.load_state_dict(sw.full_state_dict(module))
    assert 0 < plain.net.first.weight.abs().max() <= 5**-0.5
    sharded_trainer().fit(module, own())
    assert_same(module, trained_plainly(plain))
    with sharded_trainer().init_module(empty_init=True):
        assert Net().head.weight.is_meta


def test_configure_model_on_the_meta_device(ranks):
    ranks.run(2, from_meta)


class Language(L.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.model, self.was_meta = folder, None, None

    def configure_model(self):
        if self.model is None:
            self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(self.folder))
            self.was_meta = self.model.device.type == "meta"

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return sgd(self.parameters())


def from_files(folder):
    tokens = torch.randint(11, (3, 4, 5), generator=torch.Generator().manual_seed(0))
    module, plain = Language(folder), Language(folder)
    sharded_trainer(ShardwiseStrategy(weights=folder)).fit(module, DataLoader(tokens[:, dist.get_rank() :: 2], None))
    plain.model = transformers.LlamaForCausalLM.from_pretrained(folder)
    plain_trainer().fit(plain, DataLoader(tokens, None))
    assert module.was_meta
    assert_same(module, plain)


def test_weights_fill_the_transformers_model_that_a_module_holds(ranks, tmp_path):
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2)).save_pretrained(tmp_path)
    ranks.run(2, from_files, tmp_path)


def refusals():
    for options, trainer_options, message in [
        ({"mesh": (2, 2)}, {}, r"mesh=\(2, 2\) does not fit 2 ranks"),
        ({"device": "cuda:1"}, {}, "where Lightning puts the batches"),
        ({"precision": sw.Precision(compute=torch.float16)}, {"precision": "bf16-true"}, "disagree"),
        ({"strategy": "zero"}, {}, "strategy is one of"),
        ({}, {"devices": 3}, "in the process group that already exists"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            sharded_trainer(ShardwiseStrategy(**options), **trainer_options).fit(Regression(), own())


def test_options_that_cannot_work_are_refused(ranks):
    for options, message in [
        ({"ckpt_async": True}, "Did you mean ckpt_async_save"),
        ({"ckpt_format": "zarr"}, "no checkpoint format 'zarr'"),
        ({"data_sampler": range(3)}, "no transform_dataloader"),
        ({"tensor_model_parallel_size": 2}, "tensor_model_parallel_size=2"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            ShardwiseStrategy(**options)
    ranks.run(2, refusals)


class Unfreezing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net, optimizer)


class Finetuned(Regression):
    def configure_optimizers(self):
        return torch.optim.SGD([param for param in self.parameters() if param.requires_grad], lr=0.1, momentum=0.9)


def finetuning():
    options = {"enable_checkpointing": False, "max_epochs": 3}
    module = Finetuned()
    sharded_trainer(callbacks=[Unfreezing()], **options).fit(module, own())
    assert_same(module, trained_plainly(Finetuned(), callbacks=[Unfreezing()], **options))


def test_a_finetuning_callback_unfreezes_a_part(ranks):
    ranks.run(2, finetuning)
