"""The usual QLoRA scripts of TRL, Accelerate and Lightning, each against one plain process."""

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from tests.hf.accelerated import accelerating
from tests.hf.support import SAVING, arguments, assert_same_run, lora, run_script, sentences
from tests.quantization.support import assert_trains_alike, load, logits, qlora, tokens, trainable
from tests.support.parity import sgd


def sft_trainer(base, out, *, kind, in_fp32=True, **changes):
    import transformers
    import trl
    from datasets import Dataset

    model, tokenizer = load(base, kind), transformers.AutoTokenizer.from_pretrained(base, pad_token="<unk>")
    torch.manual_seed(0)
    args = arguments(out, trl.SFTConfig, max_steps=3, eval_strategy="no", **changes)
    data = Dataset.from_dict({"text": sentences(32, 0)})
    trainer = trl.SFTTrainer(model, args=args, train_dataset=data, processing_class=tokenizer, peft_config=lora())
    for parameter in trainable(trainer.model).values() if in_fp32 else ():  # TRL makes them bf16.
        parameter.data = parameter.data.bfloat16().float()
    return trainer


def _adapter_only(run):
    run.weights = {name: value for name, value in run.weights.items() if "lora_" in name}
    return run


@pytest.mark.parametrize(
    ("kind", "options"), [("double", {}), pytest.param(None, {"quantize": "nf4"}, marks=pytest.mark.slow)]
)
def test_trls_sft_trains_and_resumes(ranks, base, tmp_path, kind, options):
    (plain,) = ranks.run(1, run_script, sft_trainer, base, tmp_path / "plain", kind=kind or "nf4")
    for resume in (None, tmp_path / "ours/checkpoint-2"):
        more = {"kind": kind, "options": options, "resume": resume, **SAVING}
        ours, _ = ranks.run(2, run_script, sft_trainer, base, tmp_path / "ours", **more)
        assert_same_run(_adapter_only(ours), _adapter_only(plain), only=("loss", "grad_norm", "step"))
        assert ours.held < plain.held


def test_trls_own_bf16_adapters_resume_to_the_bit(ranks, base, tmp_path):
    first, second = (
        ranks.run(
            2,
            run_script,
            sft_trainer,
            base,
            tmp_path,
            kind="double",
            in_fp32=False,
            options={},
            resume=resume,
            **SAVING,
        )[0]
        for resume in (None, tmp_path / "checkpoint-1")
    )
    torch.testing.assert_close(second.weights, first.weights, rtol=0, atol=0)


def _accelerate(base, folder):
    for kind, options in (("double", {}), (None, {"quantize": "nf4"})):
        with accelerating(options) as accelerator:
            model, trained = accelerator.prepare(qlora(base, kind), torch.nn.Linear(2, 2))
            assert_trains_alike(sw.unwrap(model), qlora(base, kind or "nf4"), steps=1)
            assert type(sw.unwrap(trained)) is torch.nn.Linear
            accelerator.save_state(folder)
            expected = logits(sw.unwrap(model))
            for value in sw.unwrap(model).state_dict().values():
                value.zero_()
            accelerator.wait_for_everyone()
            accelerator.load_state(folder)
            assert torch.equal(logits(sw.unwrap(model)), expected)


def test_accelerate_prepares_saves_and_loads(ranks, base, tmp_path):
    ranks.run(2, _accelerate, base, tmp_path)


def _lightning(base, folder):
    import lightning as L
    from torch.utils.data import DataLoader

    from shardwise.lightning import ShardwiseStrategy
    from tests.lightning.support import plain_trainer, sharded_trainer

    class Tuning(L.LightningModule):
        def __init__(self, kind):
            super().__init__()
            self.model = qlora(base, kind)

        def training_step(self, ids):
            return self.model(ids, labels=ids).loss

        def configure_optimizers(self):
            return sgd(trainable(self).values())

    rows = torch.cat([tokens(index) for index in range(2)])
    whole, own = DataLoader(rows, 2), DataLoader(rows[dist.get_rank() :: 2], 1)
    for kind, options in (("double", {}), (None, {"quantize": "nf4"})):
        plain_trainer().fit(plain := Tuning(kind or "nf4"), whole)
        trainer = sharded_trainer(ShardwiseStrategy(**options), max_epochs=1)
        trainer.fit(Tuning(kind), own)
        trainer.save_checkpoint(folder / f"{kind}.ckpt")
        sharded_trainer(ShardwiseStrategy(**options)).fit(
            module := Tuning(kind), own, ckpt_path=folder / f"{kind}.ckpt"
        )
        torch.testing.assert_close(logits(module.model), logits(plain.model))

    sharded_trainer(precision="bf16-true", max_epochs=1).fit(module := Tuning("fp4-as-floats"), own)
    after, before = sw.full_state_dict(module), Tuning("fp4-as-floats").state_dict()
    for name in (name for name in before if "up_proj.weight" in name and "bitsandbytes" not in name):
        assert torch.equal(after[name].view(-1).view(torch.uint8), before[name].view(-1).view(torch.uint8))


@pytest.mark.slow
def test_lightning_trains_and_resumes_and_half_precision_rounds_no_part(ranks, base, tmp_path):
    ranks.run(2, _lightning, base, tmp_path)
