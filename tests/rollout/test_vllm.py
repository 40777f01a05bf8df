"""A real vLLM in the trainer's processes. `make test-vllm` installs one and runs these."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

import shardwise as sw
from shardwise.grpo import vllm_start
from shardwise.grpo.settings import GrpoSettings
from shardwise.train.pretrained import Pretrained
from shardwise.train.train_state import TrainState
from tests.rollout.support import PROMPTS, assert_from, assert_greedy, build, own_prompts, pair, tamper, with_lora
from tests.rollout.towers import FAMILIES, save_with_a_tower
from tests.support.pool import RankPool
from tests.train.support import save_tiny_model

pytestmark = pytest.mark.skipif(find_spec("vllm") is None, reason="run by `make test-vllm`")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Its attention kernels need heads of 32 or more. The vocabulary is odd, so that it pads the embedding.
WIDE = {"hidden_size": 128, "intermediate_size": 192, "initializer_range": 0.1, "vocab_size": 67}

_started = []
"""An LLM that is collected destroys the default process group."""


@pytest.fixture
def fresh_ranks():
    """vLLM keeps its groups in globals, and never lets go of a process."""
    pool = RankPool()
    yield pool
    pool.close()


def start_vllm(model, **options):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1")
    import vllm

    defaults = {
        "distributed_executor_backend": "external_launcher",
        "dtype": "float32",
        "load_format": "dummy",
        "enforce_eager": True,
        "enable_prefix_caching": True,
        "kv_cache_memory_bytes": 64 << 20,
        "max_model_len": 256,
        "max_num_seqs": 16,
        "skip_tokenizer_init": True,
        "seed": 0,
    }
    _started.append(vllm.LLM(str(model), **defaults | options))
    dist.barrier()
    # Its ranks have mapped these by now, and would leave them behind when they are killed.
    for name in re.findall(r"/dev/shm/\S*cpushm\S*", Path("/proc/self/maps").read_text()):
        Path(name).unlink(missing_ok=True)
    return _started[-1]


def configure(folder, kind="tied", **changes):
    config = build(kind, **WIDE | changes).config
    config.architectures = [type(build(kind)).__name__]
    config.save_pretrained(folder)
    return folder


def _smollm():
    model = sw.shard(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    rollout = sw.Rollout(model, start_vllm(SMOLLM))
    text = ("The capital of France is", "Once upon a time there was a")[dist.get_rank()]
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text).input_ids
    seen = []
    for _ in range(3):
        tokens = torch.tensor([prompt])
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with rollout:
            (completion,) = assert_greedy(rollout, model, [prompt], 4)
        seen.append(completion.logprobs[0])
    assert min(abs(seen[0] - seen[1]), abs(seen[1] - seen[2])) > 1e-3  # Stale weights would have failed.


def _withholding(folder):
    model, plain, step = pair(build(**WIDE).bfloat16())
    step.optimizer.param_groups[0]["lr"] = 1e-3
    llm = start_vllm(folder, dtype="bfloat16")
    for withheld, named in (
        ("model.layers.1.self_attn.k_proj.weight", "model.layers.1.self_attn.qkv_proj.weight"),
        ("model.layers.0.input_layernorm.weight", "model.layers.0.input_layernorm.weight"),
        ("lm_head.weight", "lm_head.weight"),
    ):
        sw.Rollout(model, llm).sync()
        step()
        rollout = sw.Rollout(model, llm)
        fired = tamper(rollout, lambda name, tensor, withheld=withheld: None if name == withheld else tensor)
        with pytest.raises(sw.ShardwiseError, match=f"did not replace {named}\\."), rollout:
            pass
        assert fired == [withheld]
        assert llm.llm_engine.is_sleeping()

    untied = sw.shard(with_lora(build(**WIDE).bfloat16(), ["lm_head"]))
    with pytest.raises(sw.ShardwiseError, match="tie_word_embeddings"):
        sw.Rollout(untied, llm).sync()
    with sw.Rollout(model, llm) as rollout:  # None of that has broken it.
        plain.load_state_dict(sw.full_state_dict(model))
        assert_from(plain.float(), PROMPTS, rollout.generate(PROMPTS, max_new_tokens=3), atol=0.1)
        return [each.tokens for each in rollout.generate(PROMPTS, max_new_tokens=6)]


def _one_copy_each(folder):
    _smollm()
    return _withholding(folder)


def test_tp1_follows_smollm2_and_a_withheld_tensor_raises_in_bf16(fresh_ranks, tmp_path):
    first, second = fresh_ranks.run(2, _one_copy_each, configure(tmp_path), deadline=280)
    assert first != second


def _one_copy_in_two(folder):
    llm = start_vllm(folder, tensor_parallel_size=2)
    # Longer than a block of the prefix cache, so that what earlier weights computed could be found there.
    prompts = [*own_prompts(), [index % 60 for index in range(150)]]
    for lora in (False, True):
        # Without LoRA, the projections that vLLM fuses are in different units. With it, only some are merged.
        model = with_lora(build(**WIDE)) if lora else build(**WIDE)
        model, plain, step = pair(model, units=None if lora else [torch.nn.Linear])
        rollout = sw.Rollout(model, llm, keep_weights=not lora)
        assert rollout.tp == 2
        for _ in range(2):
            step()
            with rollout:
                assert_greedy(rollout, plain, prompts)
                step()
                rollout.sync()
                assert_greedy(rollout, plain, prompts)
            assert llm.llm_engine.is_sleeping()
        with rollout:
            assert rollout.transfers == 4 + lora
            assert assert_greedy(rollout, plain, own_prompts()) or dist.get_rank() == 1

    with sw.Rollout(model, llm, verify=False) as careless, pytest.MonkeyPatch.context() as patch:
        assert_greedy(careless, plain, prompts)
        step()
        patch.setattr(careless.engine, "wake_cache", lambda: None)
        careless.sync()
        with pytest.raises(AssertionError, match="not close"):  # So it was the reset that made the above pass.
            assert_greedy(careless, plain, prompts)

    options = {"max_new_tokens": 8, "n": 3, "temperature": 2.0, "top_k": 30, "top_p": 0.9, "stop_token_ids": range(8)}
    state, drawn = rollout.state_dict(), []
    for again in (False, False, True):
        if again:
            rollout.load_state_dict(state)
        with rollout:
            completions = rollout.generate(PROMPTS, **options)
            with pytest.raises(sw.ShardwiseError, match="max_model_len is 256"):
                rollout.generate([[1] * 256], max_new_tokens=1)
        assert_from(plain, PROMPTS, completions, n=3)
        assert all((each.tokens[-1] < 8) == (each.finish_reason == "stop") for each in completions)
        drawn.append([tuple(each.tokens) for each in completions])
    assert drawn[0] == drawn[2] != drawn[1]
    assert len(set(drawn[0][:3])) > 1
    assert {each.finish_reason for each in completions} == {"stop", "length"}


def test_tp2_follows_training_with_and_without_lora(fresh_ranks, tmp_path):
    fresh_ranks.run(2, _one_copy_in_two, configure(tmp_path), deadline=280)


def _architectures(folder):
    # Experts come first: vLLM makes their group only for the first model of a process.
    for kind in ("mixtral", "llama", "qwen3", "gpt2", "lora on the head"):
        if kind == "lora on the head":
            model, options = with_lora(build(**WIDE), ["lm_head"]), {"hf_overrides": {"tie_word_embeddings": False}}
            llm = start_vllm(configure(folder / kind), **options)
        else:
            sizes = {"max_position_embeddings": 256} | ({"head_dim": 32} if kind == "qwen3" else {})
            model, llm = build(kind, **WIDE | sizes).eval(), start_vllm(configure(folder / kind, kind, **sizes))
        model, plain, step = pair(model)
        rollout = sw.Rollout(model, llm)
        for _ in range(2):
            step()
            with rollout:
                assert_greedy(rollout, plain, PROMPTS)
    for options, message in (
        ({"distributed_executor_backend": "uni"}, "external_launcher"),
        ({"logprobs_mode": "processed_logprobs"}, "logprobs_mode"),
    ):
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.Rollout(model, start_vllm(folder / "llama", **options))
    real = sw.shard(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16))
    sw.Rollout(real, start_vllm(SMOLLM, dtype="bfloat16"), tolerance=0.25).sync()  # Half the default.


@pytest.mark.slow
def test_other_architectures_and_settings(fresh_ranks, tmp_path):
    fresh_ranks.run(1, _architectures, tmp_path, deadline=280)


def _text_only(folder, family):
    save_tiny_model(folder)
    save_with_a_tower(folder, family)
    precision = "bf16" if family == "qwen3_5" else "fp32"  # The CPU's kernel for its linear attention takes no other.
    settings = GrpoSettings(model=str(folder), data="", reward="", out="", precision=precision)
    cpu = torch.device("cpu")
    train_state = TrainState(settings, Pretrained.find(str(folder)), cpu, longest=32, stop_tokens=[])
    _started.append(llm := vllm_start.start_vllm(settings, str(folder), train_state, cpu, 32))
    sw.Rollout(train_state.model, llm).sync()
    return llm.apply_model(lambda model: {name.split(".")[0] for name, _ in model.named_parameters()})[0]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_grpo_has_it_build_the_language_model_alone(fresh_ranks, tmp_path, family):
    assert fresh_ranks.run(1, _text_only, tmp_path, family, deadline=280) == [{"language_model"}]


@pytest.mark.slow
def test_a_script_ends_cleanly(tmp_path):
    script = f"""
from tests.rollout.test_vllm import *
model = sw.shard(build(**WIDE))
sw.Rollout(model, start_vllm({str(configure(tmp_path))!r})).sync()
print("synced")
"""
    options = {"cwd": Path(__file__).parents[2], "capture_output": True, "text": True, "timeout": 200}
    done = subprocess.run([sys.executable, "-c", script], **options)
    assert (done.returncode, "synced" in done.stdout, "Traceback" in done.stderr) == (0, True, False), done.stderr
