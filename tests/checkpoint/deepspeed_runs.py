"""Train with the real DeepSpeed, and save. It patches torch on import, so it runs only in processes of its own.

    python -m tests.checkpoint.deepspeed_runs FOLDER RANKS CASE...

Each case leaves a checkpoint in `FOLDER/CASE`, and in `FOLDER/CASE.pt` what DeepSpeed itself says of it: the state that
its own accessors gave at the save, and the losses and weights of the steps that followed.

`deepspeed_checkpoints.tar.xz` has such a folder for each release, less DeepSpeed's scripts and the Trainer's generator
states and arguments. 0.20.4 ran `CASES` on 3 ranks and `_OTHERS` on 2. The older ones ran some of `CASES` on 2. Before
0.14 the CPU accelerator needs Intel's extension, so those ran with the accelerator of 0.14.4, pydantic 1, and small
patches to their reduction of gradients. Their saving code was untouched.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

BEFORE, AFTER = range(3), range(3, 7)
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 4}}
WARMUP = {"warmup_min_lr": 0.0, "warmup_max_lr": 0.01, "warmup_num_steps": 10, "warmup_type": "linear"}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, width + 2)
        self.down = nn.Linear(width + 2, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """Tied and frozen weights, a module under two names, odd sizes, a buffer that changes and a transposed one."""

    def __init__(self, seed=0, width=5):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.gain = nn.Parameter(torch.full((1,), 0.5))
        self.mix = self.again = nn.Linear(width, width)
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.tensor(seed))
        self.register_buffer("turned", torch.randn(width, 6).t())

    def forward(self, tokens):
        self.calls += 1
        x = self.frozen(self.embed(tokens))
        x = x + self.turned.to(x.dtype)
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(self.gain * self.mix(x)).float(), tokens.roll(1))


def groups_of(model):
    """The last is smaller than the number of ranks, so some hold only its padding."""
    trained = [param for param in model.parameters() if param.requires_grad and param is not model.gain]
    matrices, vectors = ([param for param in trained if (param.ndim == 2) == wide] for wide in (True, False))
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}, {"params": [model.gain], "lr": 0.03}]


def batch(step):
    """The same on every rank, so that the mean gradient is one process's at any world size."""
    return torch.randint(11, (6,), generator=torch.Generator().manual_seed(step))


def decay(step):
    return 0.5 + np.cos(step / 4) / 2  # This puts numpy's numbers into the groups.


OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1),
    "amsgrad": lambda groups: torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1, amsgrad=True),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.05, momentum=0.9),
}


@dataclass
class Case:
    zero: dict
    config: dict = field(default_factory=dict)
    optimizer: str = "adamw"
    saving: dict = field(default_factory=dict)

    @property
    def dtype(self):
        return torch.bfloat16 if "bf16" in self.config else torch.float16 if "fp16" in self.config else torch.float32


def _own(kind, **options):
    """One of DeepSpeed's optimizers, which it compiles."""
    return {"optimizer": {"type": kind, "params": {"lr": 0.01, "betas": [0.9, 0.95], "weight_decay": 0.1, **options}}}


_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
CASES = {
    "zero0": Case({"stage": 0}),
    "zero1": Case({"stage": 1}),
    "zero2": Case({"stage": 2}),
    "zero3": Case({"stage": 3}),
    "zero1-bf16": Case({"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),  # Its BF16_Optimizer.
    "zero2-bf16": Case({"stage": 2}, BF16),
    "zero3-bf16": Case({"stage": 3}, BF16),
    "zero2-fp16": Case({"stage": 2}, FP16),
    "zero3-fp16": Case({"stage": 3}, FP16),
    "zero2-round-robin": Case({"stage": 2, "round_robin_gradients": True}),
    "zero2-aligned": Case({"stage": 2, "parameter_alignment": True}),
    "zero2-elastic": Case({"stage": 2, "elastic_checkpoint": True}),
    "zero3-sub-groups": Case({"stage": 3, "sub_group_size": 20}, optimizer="amsgrad"),
    "zero3-no-frozen": Case({"stage": 3}, saving={"exclude_frozen_parameters": True}),
    "zero2-sgd": Case({"stage": 2}, optimizer="sgd"),
    "zero2-warmup": Case({"stage": 2}, {"scheduler": {"type": "WarmupLR", "params": WARMUP}}),
    "zero2-offload": Case({"stage": 2} | _OFFLOAD, {"zero_force_ds_cpu_optimizer": False}),
    "zero3-offload": Case({"stage": 3} | _OFFLOAD, {"zero_force_ds_cpu_optimizer": False}),
    "zero2-fused-adam": Case({"stage": 2}, _own("AdamW")),
    "zero2-fused-l2": Case({"stage": 2}, _own("Adam", adam_w_mode=False)),
    "zero3-cpu-adam": Case({"stage": 3, "sub_group_size": 20} | _OFFLOAD, _own("AdamW")),
}


def _run_case(folder, name):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    case, model = CASES[name], Net()
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    config |= case.config | {"zero_optimization": case.zero | {"reduce_bucket_size": 1000}}
    given = {"model_parameters": groups_of(model)}
    if "optimizer" not in config:
        given = {"optimizer": OPTIMIZERS[case.optimizer](groups_of(model))}
    if "scheduler" not in config:
        given["lr_scheduler"] = lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, decay)
    engine, *_ = deepspeed.initialize(model=model, config=config, **given)

    def train(steps):
        for step in steps:
            engine.backward(loss := engine(batch(step)))
            engine.step()
            yield loss.item()

    def state(keys):
        found = {name: buffer.clone() for name, buffer in model.named_buffers()}
        for name, param in model.named_parameters():
            with deepspeed.zero.GatheredParameters([param]):
                found[name] = param.detach().clone()
            # With round robin, its accessors look in the wrong places.
            if param.requires_grad and case.zero["stage"] and "round_robin_gradients" not in case.zero:
                found[name] = safe_get_full_fp32_param(param).detach().clone()
                found |= {f"{name}/{key}": safe_get_full_optimizer_state(param, key).clone() for key in keys}
        return found

    list(train(BEFORE))
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):  # Its accessors know only the first group's state.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    client = {"epoch": 2, "loader": {"seen": torch.arange(3)}, "args": argparse.Namespace(out=Path("/run"), seed=1)}
    engine.save_checkpoint(folder / name, client_state=client, **case.saving)
    keys = ["momentum_buffer"] if case.optimizer == "sgd" else ["exp_avg", "exp_avg_sq"]
    told = {"saved": state(keys), "losses": list(train(AFTER)), "final": state([])}
    if dist.get_rank() == 0:
        torch.save(told, folder / f"{name}.pt")
        (folder / name / "zero_to_fp32.py").unlink(missing_ok=True)


def _run_pipeline(folder):
    import deepspeed

    model = deepspeed.PipelineModule([Block(5), Block(5)], num_stages=2, loss_fn=nn.MSELoss())
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine.save_checkpoint(folder / "pipeline")


def _run_experts(folder):
    import deepspeed
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    model = nn.Sequential(MoE(5, Block(5), num_experts=2, ep_size=2))
    optimizer = torch.optim.AdamW(split({"params": list(model.parameters()), "name": "all"}))
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
    deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0].save_checkpoint(folder / "experts")


def llama(seed=0):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes))


def _run_trainer(folder):
    from transformers import Trainer, TrainingArguments

    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True, "reduce_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto", "zero_optimization": zero}
    options = {"learning_rate": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.0, "optim": "adamw_torch"}
    arguments = TrainingArguments(folder / "trainer", deepspeed=config, max_steps=6, save_steps=3, **options)
    rows = [{"input_ids": batch(0), "labels": batch(0)}] * 96
    Trainer(llama(), arguments, train_dataset=rows).train()


_OTHERS = {"pipeline": _run_pipeline, "experts": _run_experts, "trainer": _run_trainer}


def _work(folder, names):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store=dist.FileStore(os.environ["STORE"], size), rank=rank, world_size=size)
    import deepspeed

    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False  # It would compile an all-reduce.
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True  # torch computes it on any CPU, if slowly.
    deepspeed.init_distributed("gloo")
    for name in names:
        _OTHERS[name](folder) if name in _OTHERS else _run_case(folder, name)
    dist.barrier()
    dist.destroy_process_group()


def run(folder, ranks, names, module=__spec__.name):
    with tempfile.TemporaryDirectory() as scratch:
        shared = {"DS_ACCELERATOR": "cpu", "WORLD_SIZE": str(ranks), "LOCAL_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
        shared |= {"STORE": f"{scratch}/store", "GLOO_SOCKET_IFNAME": "lo", "TRITON_CACHE_DIR": scratch}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "TORCHDYNAMO_DISABLE": "1"}
        workers, log = [], Path(scratch, "log")
        try:
            with log.open("w") as output:
                for rank in map(str, range(ranks)):
                    command = [sys.executable, "-m", module, str(folder), "-", *names]
                    env = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
                    workers.append(subprocess.Popen(command, env=env, stdout=output, stderr=output))
            assert not any(worker.wait(timeout=280) for worker in workers), log.read_text()
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


if __name__ == "__main__":
    if sys.argv[2] == "-":
        _work(Path(sys.argv[1]), sys.argv[3:])
    else:
        run(Path(sys.argv[1]).absolute(), int(sys.argv[2]), sys.argv[3:])
