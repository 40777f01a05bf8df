"""One combination of features: its model, optimizer and batches, and what one plain process makes of them."""

from dataclasses import dataclass, replace

import torch
import transformers

import shardwise as sw
from shardwise.engine import quantized_parameters
from tests.quantization.support import adapted, load, save_base
from tests.train.support import WORDS, as_on_a_gpu

STEPS, ROWS, LENGTH = 4, 12, 8
FACTORS = {
    "strategy": ("full", "grads", "optimizer", "none"),
    "precision": ("fp32", "bf16", "residual", "bf16_grads"),
    "offload": (None, "offload", "offload_state"),
    "recompute": (None, "recompute", "offload_inputs", "tiles"),
    "compile": (None, "compile"),
    "optimizer": ("adamw", "sgd", "8bit", "muon", "adafactor"),
    "quantization": (None, "nf4", "bitsandbytes"),
    "lora": (None, "lora"),
    "layout": ("sharded", "replicate", "context", "tensor", "expert"),
    "elastic": (None, "elastic"),
    "store": ("folder", "bucket"),
    "adapter": ("loop", "accelerate", "trainer", "lightning", "fabric"),
}
REFUSED = [
    {"strategy": "none", "layout": "tensor"},
    {"strategy": "none", "layout": "expert"},
    {"optimizer": "8bit", "offload": "offload_state"},
    {"optimizer": "sgd", "precision": "residual"},
    {"optimizer": "sgd", "precision": "bf16_grads"},
    {"adapter": "trainer", "store": "bucket"},
    {"adapter": "trainer", "quantization": "nf4", "lora": None},
    *({"adapter": name, "elastic": "elastic"} for name in FACTORS["adapter"][1:]),
]
CANNOT_BE_WRITTEN = [
    {"optimizer": "sgd", "offload": "offload_state"},  # It is an option of Shardwise's own optimizers.
    {"optimizer": "adafactor", "offload": "offload_state"},
    {"quantization": "bitsandbytes", "lora": None},  # transformers trains such a model only through an adapter.
]
_PRECISIONS = {
    "fp32": "auto",
    "bf16": sw.Precision(compute=torch.bfloat16),
    "residual": sw.Precision(compute=torch.bfloat16, residual=True),
    "bf16_grads": sw.Precision(compute=torch.bfloat16, grad=torch.bfloat16),
}
_ACTIVATIONS = {
    None: {},
    "recompute": {"recompute": True},
    "offload_inputs": {"recompute": True, "offload_inputs": True},
    "tiles": {"tile_tokens": 5},
}


def save_bases(folder):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]}
    save_base(folder / "dense", **sizes, attention_bias=False, mlp_bias=True)
    save_base(folder / "mixture", "qwen3_moe", **sizes, **experts, attention_bias=False)
    return folder


@dataclass(frozen=True)
class Case:
    strategy: str = "full"
    precision: str = "fp32"
    offload: str | None = None
    recompute: str | None = None
    compile: str | None = None
    optimizer: str = "adamw"
    quantization: str | None = None
    lora: str | None = None
    layout: str = "sharded"
    elastic: str | None = None
    store: str = "folder"
    adapter: str = "loop"

    def __str__(self):
        return "-".join(filter(None, vars(self).values()))

    def elsewhere(self):
        """How many ranks resume it, and the layout and strategy that they have."""
        layout = {"sharded": "tensor", "replicate": "context", "tensor": "context"}.get(self.layout, "sharded")
        strategy = "grads" if self.strategy == "full" else "full"
        return 3 if layout == "sharded" else 2, replace(self, layout=layout, strategy=strategy, compile=None)

    @property
    def ranks_with_one_batch(self):
        return 2 if self.layout in ("context", "tensor") else 1

    def options(self):
        return _ACTIVATIONS[self.recompute] | {
            "strategy": self.strategy,
            "precision": _PRECISIONS[self.precision],
            "offload": self.offload == "offload",
            "quantize": "nf4" if self.quantization == "nf4" else None,
            "parallel": sw.Parallel(**{} if self.layout == "sharded" else {self.layout: 2}),
        }

    def base(self, bases):
        return bases / ("mixture" if self.layout == "expert" else "dense")

    def build(self, base):
        config = transformers.AutoConfig.from_pretrained(base)
        if base.name == "mixture" and self.precision != "fp32":  # Rounding would send a few tokens to other experts.
            config.num_experts_per_tok = config.num_experts
        experts = "eager" if torch.cuda.is_available() else None  # The emulator lacks the grouped product's kernels.
        kind = "double" if self.quantization == "bitsandbytes" else None
        model = load(base, kind, config=config, experts_implementation=experts).train()
        for block in model.model.layers if self.compile else ():
            block.compile(backend="eager")
        if self.lora:
            return adapted(model, r=64, lora_alpha=16)  # Smaller matrices would keep 32-bit moments.
        model.model.layers[1].requires_grad_(not self.quantization)
        return model

    def make_optimizer(self, model):
        """Large epsilons let an optimizer show a gradient's scale, and keep it from magnifying rounding.

        Each of Muon's iterations magnifies that too, so it has only one.
        """
        trained = [each for each in model.parameters() if each.requires_grad]
        adam = {"lr": 0.01, "eps": 0.01, "weight_decay": 0.01, "offload_state": 0.5 * (self.offload == "offload_state")}
        match self.optimizer:
            case "sgd":
                return torch.optim.SGD(trained, lr=0.05, momentum=0.9)
            case "adafactor":
                return torch.optim.Adafactor(trained, lr=0.01, eps=(1e-4 if self.lora else 3e-3, 1e-3))
            case "muon":
                return sw.Muon(model, **adam, ns_steps=1)
        return sw.AdamW(trained, **adam, moment_bits=8 if self.optimizer == "8bit" else 32)


def rows_of(step):
    """Odd steps have few labels, and so a large gradient. They are clipped, and the others show its scale."""
    ids = torch.randint(len(WORDS), (ROWS, LENGTH), generator=torch.Generator().manual_seed(step))
    labels = ids.clone()
    labels[:, : (LENGTH - 1) * (step % 2)] = -100
    return [{"input_ids": each, "labels": own} for each, own in zip(ids, labels, strict=True)]


def trained_weights(model, state):
    return {name: state[name].detach().cpu().clone() for name, each in model.named_parameters() if each.requires_grad}


@dataclass
class Oracle:
    first: dict
    last: dict
    max_norm: float

    def error(self, weights):
        """For the tensor that is furthest off, its distance as a share of how far it has moved."""
        assert weights.keys() == self.last.keys()
        last, first = self.last, self.first
        return max(
            (((weights[name] - last[name]).norm() / (last[name] - first[name]).norm()).item(), name) for name in last
        )


def train_plainly(case, base, *, in_bf16=False, forgets_at=None):
    """`forgets_at` is a step that starts with a new optimizer, as after a load that lost the old one's state."""
    from bitsandbytes import functional

    case = replace(case, compile=None, offload=None)
    model = as_on_a_gpu(case.build(base))
    for weight in quantized_parameters(model) if case.quantization == "nf4" else ():
        weight.data = functional.dequantize_4bit(*functional.quantize_4bit(weight.data, blocksize=64, quant_type="nf4"))
    first, max_norm = trained_weights(model, dict(model.named_parameters())), None
    for step in range(STEPS):
        if step in (0, forgets_at):
            optimizer = case.make_optimizer(model)
        with torch.autocast("cpu", enabled=in_bf16):
            loss = model(**torch.utils.data.default_collate(rows_of(step))).loss
        loss.backward()
        max_norm = max_norm or 1.5 * torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
    return Oracle(first, trained_weights(model, dict(model.named_parameters())), max_norm)
