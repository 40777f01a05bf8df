"""A tiny model, ways to run a job, and the oracle that its results are held to."""

import io
import json
import os
from contextlib import redirect_stderr
from dataclasses import dataclass, fields, replace
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from shardwise import AdamW, ShardwiseError
from shardwise.train.job import Job
from shardwise.train.pretrained import add_lora
from shardwise.train.start import run_rank

WORDS = [f"w{number}" for number in range(30)]
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def save_tiny_model(folder, seed=0, family="llama", template=TEMPLATE, width=16, **options):
    special = ["<end>", "<unk>", "<user>", "<assistant>"]
    vocabulary = {word: index for index, word in enumerate(special + WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", unk_token="<unk>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(vocabulary),
        hidden_size=width,
        intermediate_size=width * 3 // 2,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=64,
        initializer_range=0.8 / width**0.5,
        tie_word_embeddings=True,
        **options,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


@dataclass
class Outcome:
    code: int | None
    error: str | None
    said: str


def run_and_listen(settings, cache, before, kind=Job, draws=False):
    os.environ["HF_DATASETS_CACHE"] = cache
    with redirect_stderr(io.StringIO()) as said, pytest.MonkeyPatch.context() as patch:
        if not draws:  # Rendering the plot takes a third of a tiny run's time.
            patch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **options: None)
        if before:
            before(patch)
        try:
            return Outcome(run_rank(kind.prepare(settings)), None, said.getvalue())
        except ShardwiseError as error:
            return Outcome(None, str(error), said.getvalue())


def train_on(ranks, size, settings, before=None, deadline=240, kind=Job, draws=False):
    """Run on the pool's ranks. `before(monkeypatch)` runs on each."""
    first, *others = ranks.run(
        size, run_and_listen, settings, os.environ["HF_DATASETS_CACHE"], before, kind, draws, deadline=deadline
    )
    assert all((other.code, other.error) == (first.code, first.error) for other in others)
    return first


def arguments(settings, command="train"):
    """The command line for settings that turn nothing off."""
    argv = [command, settings.model, settings.data]
    for field in fields(settings)[2:]:
        if (value := getattr(settings, field.name)) != field.default:
            flag = f"--{field.name.replace('_', '-')}"
            if field.name in ("reward", "reward_weights", "tools"):
                argv += [f"{flag.removesuffix('s')}={each}" for each in value]
            else:
                argv.append(flag if value is True else f"{flag}={value}")
    return argv


def rows(settings, name="metrics.jsonl"):
    path = Path(settings.out, name)
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def checkpoints(settings):
    return sorted(os.listdir(Path(settings.out, "checkpoints")))


def mean_loss(model, samples):
    """By transformers' own loss, on one padded and masked batch."""

    def padded(arrays, filler):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(array) for array in arrays], True, filler)

    ids = padded([sample.input_ids for sample in samples], -1)
    labels = padded([sample.labels for sample in samples], -100)
    return model(input_ids=ids.clamp(min=0), attention_mask=ids >= 0, labels=labels).loss


def _to_float8(model):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def is_chosen(layer, name):
        return not ("lora_" in name or "lm_head" in name or any(size % 16 for size in layer.weight.shape))

    config = replace(Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"), emulate=True)
    convert_to_float8_training(model, config=config, module_filter_fn=is_chosen)


def as_on_a_gpu(model):
    """On a CPU with AVX512-BF16, bitsandbytes evaluates with a kernel that rounds to bf16 and fails on small layers."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def load_as_nf4(folder):
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": nf4, "device_map": "cpu", "use_kernels": False}
    return as_on_a_gpu(transformers.AutoModelForCausalLM.from_pretrained(folder, **options))


def plain_model(job):
    settings = job.settings
    if settings.quantize:
        model = load_as_nf4(settings.model)
        torch.manual_seed(settings.seed)
        return add_lora(model, settings)
    model = job.pretrained.load(settings, torch.float32)
    if settings.float8:
        _to_float8(model)
    return model


def plain_optimizers(model, settings):
    """One for each parameter. torch has no 8-bit moments, so those are ours, on plain tensors."""

    def optimizer_for(name, parameter):
        options = {"lr": settings.peak_lr, "weight_decay": settings.weight_decay * (parameter.ndim > 1)}
        if settings.optimizer == "muon" and parameter.ndim == 2 and ".layers." in name:
            return torch.optim.Muon([parameter], adjust_lr_fn="match_rms_adamw", **options)
        if settings.optimizer == "adamw-8bit":
            return AdamW([parameter], moment_bits=8, **options)
        return torch.optim.AdamW([parameter], **options)

    return [optimizer_for(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]


def oracle(settings):
    """One plain process with stock PyTorch. Returns the trained model, and (loss, norm, tokens) for each step."""
    job = Job.prepare(settings)
    model = plain_model(job).train()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizers = plain_optimizers(model, settings)
    curve = []
    for step in range(1, job.total_steps + 1):
        samples = list(job.order.take(step, job.corpus.train))
        loss = mean_loss(model, samples)
        # Float8 rounds the gradients of a sum, which `train` takes, in another way than those of a mean.
        tokens = sum(int((sample.labels[1:] >= 0).sum()) for sample in samples) if settings.float8 else 1
        (loss * tokens).backward()
        torch._foreach_div_([parameter.grad for parameter in trainable if parameter.grad is not None], tokens)
        norm = torch.nn.utils.clip_grad_norm_(trainable, settings.max_grad_norm or float("inf"))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = settings.lr_at(step, job.total_steps)
            optimizer.step()
            optimizer.zero_grad()
        curve.append(
            (loss.item(), norm.item(), settings.batch_tokens or sum(len(sample.input_ids) for sample in samples))
        )
    return model.eval(), curve


def _without_float8(model, settings):
    ordinary = Job.prepare(settings).pretrained.load(settings, torch.float32)
    ordinary.load_state_dict(model.state_dict())
    return ordinary.eval()


def assert_matches_oracle(settings, tolerance=1e-4):
    expected_model, curve = oracle(settings)
    losses, norms, tokens = zip(*curve, strict=True)
    metrics = rows(settings)
    assert [row["step"] for row in metrics] == list(range(1, len(curve) + 1))
    assert [row["tokens"] for row in metrics] == list(tokens)
    assert [row["loss"] for row in metrics] == pytest.approx(losses, rel=tolerance)
    assert [row["grad_norm"] for row in metrics] == pytest.approx(norms, rel=10 * tolerance)

    exported = transformers.AutoModelForCausalLM.from_pretrained(Path(settings.out, "model"))
    if settings.float8:  # The export is an ordinary model.
        expected_model = _without_float8(expected_model, settings)
    probe = torch.arange(30)[None]
    torch.testing.assert_close(exported(probe).logits, expected_model(probe).logits, rtol=0, atol=10 * tolerance)
    return expected_model
