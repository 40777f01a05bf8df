"""The same job as users write it for each adapter. Each script resumes unless it starts at step 0, and then saves."""

import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, default_collate

import shardwise as sw
from tests.pairs.case import ROWS, STEPS, Case, rows_of, trained_weights
from tests.support.buckets import using

DOOMED_RANK, DOOMED_STEP = 0, 1


@dataclass(frozen=True)
class Stage:
    case: Case
    base: Path
    steps: range
    place: str
    """A folder or a URL, for checkpoints."""
    max_norm: float
    variables: dict

    @property
    def batch_size(self):
        return ROWS * self.case.ranks_with_one_batch // dist.get_world_size()

    def loader(self, step):
        return DataLoader(rows_of(step), self.batch_size)

    def run(self):
        """Returns the weights that it has trained."""
        torch._dynamo.reset()
        if "s3fs" in sys.modules:  # Lightning's instance from an earlier test would have that test's endpoint.
            sys.modules["s3fs"].S3FileSystem.clear_instance_cache()
        # On an emulated GPU, bitsandbytes would have Inductor compile its kernels.
        stance = {"force_backend": "eager"} if self.case.compile else {"stance": "force_eager"}
        with using(self.variables), torch.compiler.set_stance(**stance):
            model = self.case.build(self.base)
            SCRIPTS["elastic" if self.case.elastic and self.case.adapter == "loop" else self.case.adapter](self, model)
        self._check_features(model)
        return trained_weights(model, sw.full_state_dict(model))

    def _check_features(self, model):
        """An adapter must not have dropped an option."""
        assert f"strategy {self.case.strategy!r}" in (description := sw.describe(model)), description
        assert any(each.dtype == torch.uint8 for each in model.parameters()) == bool(self.case.quantization)
        if not self.case.elastic:  # Three survivors form no group of two.
            assert sw.data_rank(model)[1] == ROWS // self.batch_size
            assert self.case.layout != "expert" or any(map(sum, sw.expert_load(model).values()))

    def ask_for_elastic(self, model, optimizer):
        if self.case.elastic:
            sw.Elastic(model, optimizer)


def plain_loop(stage, model):
    optimizer = stage.case.make_optimizer(sw.shard(model, **stage.case.options()))
    if stage.steps.start:
        sw.load(stage.place, model, optimizer)
    index, count = sw.data_rank(model)
    for step in stage.steps:
        model(**default_collate(rows_of(step)[index::count])).loss.backward()
        sw.clip_grad_norm_(model, stage.max_norm)
        optimizer.step()
        optimizer.zero_grad()
    sw.save(stage.place, model, optimizer)


def elastic_loop(stage, model):
    optimizer = stage.case.make_optimizer(sw.shard(model, **stage.case.options()))
    is_doomed, begun = dist.get_rank() == DOOMED_RANK, []

    def gradients(step):
        begun.append(step.index)
        rows = step.share(rows_of(step.index))
        loss = model(**default_collate(rows)).loss * len(rows)
        if is_doomed and step.index == DOOMED_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        sw.normalize_grads_(model, len(rows))
        sw.clip_grad_norm_(model, stage.max_norm)

    sw.Elastic(model, optimizer, checkpoint_dir=stage.place).run(gradients, steps=stage.steps.stop)
    assert begun == sorted([*stage.steps, *{DOOMED_STEP}.intersection(stage.steps)])


def accelerate(stage, model):
    from tests.hf.accelerated import accelerating

    with accelerating(stage.case.options()) as accelerator:
        model, optimizer = accelerator.prepare(model, stage.case.make_optimizer(model))
        stage.ask_for_elastic(model, optimizer)
        in_bucket = stage.case.store == "bucket"
        if stage.steps.start:
            sw.load(stage.place, model, optimizer) if in_bucket else accelerator.load_state(stage.place)
        for step in stage.steps:
            (batch,) = accelerator.prepare_data_loader(stage.loader(step))
            accelerator.backward(model(**batch).loss)
            accelerator.clip_grad_norm_(model.parameters(), stage.max_norm)
            optimizer.step()
            optimizer.zero_grad()
        sw.save(stage.place, model, optimizer) if in_bucket else accelerator.save_state(stage.place)


def trainer(stage, model):
    from accelerate.state import AcceleratorState

    from tests.hf.support import arguments, launched

    class Asking(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **rest):
            stage.ask_for_elastic(model, optimizer)

    with launched():
        AcceleratorState._reset_state(reset_partial_state=True)
        options = arguments(
            stage.place,
            per_device_train_batch_size=stage.batch_size,
            gradient_accumulation_steps=1,
            train_sampling_strategy="sequential",
            max_steps=stage.steps.stop,
            max_grad_norm=stage.max_norm,
            lr_scheduler_type="constant",
            eval_strategy="no",
            save_strategy="steps",
            save_steps=stage.steps.stop,
            use_cpu=not torch.cuda.is_available(),
        )
        rows, optimizers = (
            [row for step in range(STEPS) for row in rows_of(step)],
            (stage.case.make_optimizer(model), None),
        )
        made = transformers.Trainer(model, options, train_dataset=rows, optimizers=optimizers, callbacks=[Asking()])
        sw.hf.enable(made, **stage.case.options()).train(resume_from_checkpoint=bool(stage.steps.start))


def lightning(stage, model):
    import lightning as L

    from tests.lightning.support import sharded_trainer

    class Module(L.LightningModule):
        """Each step is an epoch, as Lightning shuffles within one."""

        def __init__(self):
            super().__init__()
            self.model = model

        def configure_optimizers(self):
            return stage.case.make_optimizer(self.model)

        def on_train_start(self):
            stage.ask_for_elastic(self, self.trainer.optimizers)

        def train_dataloader(self):
            return stage.loader(self.current_epoch)

        def training_step(self, batch):
            return self.model(**batch).loss

    made = sharded_trainer(
        sw.lightning.ShardwiseStrategy(**stage.case.options()),
        accelerator=sw.init().type,
        use_distributed_sampler=True,
        reload_dataloaders_every_n_epochs=1,
        max_epochs=stage.steps.stop,
        gradient_clip_val=stage.max_norm,
    )
    made.fit(Module(), ckpt_path=f"{stage.place}/last.ckpt" if stage.steps.start else None)
    made.save_checkpoint(f"{stage.place}/last.ckpt")


def fabric(stage, model):
    from tests.lightning.support import sharded_fabric

    made = sharded_fabric(sw.lightning.ShardwiseStrategy(**stage.case.options()), accelerator=sw.init().type)
    model, optimizer = made.setup(model, stage.case.make_optimizer(model))
    stage.ask_for_elastic(model, optimizer)
    if stage.steps.start:
        made.load(f"{stage.place}/last.ckpt", {"model": model, "optimizer": optimizer})
    for step in stage.steps:
        (batch,) = made.setup_dataloaders(stage.loader(step))
        made.backward(model(**batch).loss)
        made.clip_gradients(model, optimizer, max_norm=stage.max_norm)
        optimizer.step()
        optimizer.zero_grad()
    made.save(f"{stage.place}/last.ckpt", {"model": model, "optimizer": optimizer})


SCRIPTS = {"loop": plain_loop, "elastic": elastic_loop} | {
    f.__name__: f for f in (accelerate, trainer, lightning, fabric)
}
