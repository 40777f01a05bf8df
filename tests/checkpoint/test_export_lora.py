import json

import peft
import pytest
import torch
from torch import nn

import shardwise as sw
from tests.checkpoint.export_cases import assert_same, build, bytes_in, logits, reopen, weights_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
AS_PEFT_MERGES = {
    "linear": ("tied", {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "rslora": ("llama", ATTENTION | {"use_rslora": True, "rank_pattern": {"v_proj": 5}}),
    "dora": ("llama", {"target_modules": ["q_proj", "up_proj", "embed_tokens"], "use_dora": True}),
    "dora_conv1d": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": True}),
    "convolution_and_biases": ("vit", {"target_modules": ["projection"], "lora_bias": True, "bias": "all"}),
    "modules_to_save": ("classifier", ATTENTION | {"task_type": "SEQ_CLS", "modules_to_save": ["norm"]}),
    "saved_tied_head": ("tied", ATTENTION | {"modules_to_save": ["lm_head"]}),
    "saved_and_kept_tied": ("tied", ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "trainable_tokens": ("tied", ATTENTION | {"trainable_token_indices": [3, 5]}),
    "experts": ("mixtral", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
}
# merge_and_unload writes to the shared weight, and so changes the model.
ON_A_TIED_WEIGHT = {
    "tied_head": ("tied", {"target_modules": ["lm_head"]}),
    "tied_embedding": ("gpt2", {"target_modules": ["wte"]}),
    "tied_both": ("tied", {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
    "tied_t5_head": ("t5", {"target_modules": ["lm_head", "q"]}),
}
CASES = AS_PEFT_MERGES | ON_A_TIED_WEIGHT


def perturb(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def trained(case):
    kind, options = CASES[case]
    return perturb(peft.get_peft_model(build(kind), peft.LoraConfig(r=3, lora_alpha=6, **options)))


def export_both(case, folder, sharded):
    model = sw.shard(trained(case)) if sharded else trained(case)
    before = sw.full_state_dict(model)
    sw.export(folder / "merged", model)
    sw.export(folder / "adapter", model, lora="adapter", max_file_bytes=100)
    assert_same(sw.full_state_dict(model), before)


@pytest.mark.parametrize("case", CASES)
def test_merged_and_adapter_both_compute_what_the_trained_model_does(ranks, tmp_path, case):
    # PEFT ties these adapters as transposed views of one another, which shard refuses.
    ranks.run(2, export_both, case, tmp_path, sharded=case != "tied_both")
    kind, model = CASES[case][0], trained(case)
    expected = logits(model)
    assert not torch.allclose(expected, logits(build(kind)), atol=1e-3)

    model.save_pretrained(tmp_path / "reference")
    assert_same(weights_in(tmp_path / "adapter"), weights_in(tmp_path / "reference"))
    ours, theirs = (peft.PeftConfig.from_pretrained(tmp_path / name) for name in ("adapter", "reference"))
    ours.base_model_name_or_path = theirs.base_model_name_or_path
    for config in (ours, theirs):  # PEFT lists these in the order of a set, which differs between processes.
        config.target_parameters = sorted(config.target_parameters or ())
    assert ours == theirs
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(build(kind), tmp_path / "adapter")), expected)

    merged = reopen(kind, tmp_path / "merged")
    torch.testing.assert_close(logits(merged), expected)
    if case in AS_PEFT_MERGES:
        assert_same(merged.state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize(("case", "tied"), [("linear", True), ("saved_and_kept_tied", True), ("tied_head", False)])
def test_the_config_says_whether_the_head_is_still_tied(tmp_path, case, tied):
    model = trained(case)
    before = logits(model)
    sw.export(tmp_path, model)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] == tied
    assert ("lm_head.weight" in weights_in(tmp_path)) != tied
    assert model.config.tie_word_embeddings
    assert torch.equal(logits(model), before)


def test_a_bf16_base_stays_bf16_under_an_fp32_adapter(tmp_path):
    model = perturb(peft.get_peft_model(build("llama").bfloat16(), peft.LoraConfig(**ATTENTION)))
    sw.export(tmp_path, model)
    assert_same(reopen("llama", tmp_path).state_dict(), model.merge_and_unload().state_dict())


def test_an_adapter_that_is_already_merged_counts_once(tmp_path):
    model = trained("linear")
    model.merge_adapter()
    sw.export(tmp_path, model)
    torch.testing.assert_close(logits(reopen("tied", tmp_path)), logits(model))


@pytest.mark.parametrize("injected", [False, True])
def test_the_active_adapter_is_the_one_exported(tmp_path, injected):
    first, second = peft.LoraConfig(**ATTENTION), peft.LoraConfig(target_modules=["k_proj", "v_proj"])
    model = build("llama")
    if injected:
        model.add_adapter(first)
        model.add_adapter(second, "second")
    else:
        model = peft.get_peft_model(model, first)
        model.add_adapter("second", second)
    for name in ("default", "second"):
        model.set_adapter(name)
        perturb(model)
    sw.export(tmp_path / "merged", model)
    sw.export(tmp_path / "adapter", model, lora="adapter")
    for reopened in (
        reopen("llama", tmp_path / "merged"),
        peft.PeftModel.from_pretrained(build("llama"), tmp_path / "adapter"),
    ):
        torch.testing.assert_close(logits(reopened), logits(model))


def test_several_active_adapters_merge_but_are_not_one_adapter(tmp_path):
    model = trained("linear")
    model.add_adapter("second", peft.LoraConfig(**ATTENTION))
    model.base_model.set_adapter(["default", "second"])
    sw.export(tmp_path, perturb(model))
    torch.testing.assert_close(logits(reopen("tied", tmp_path)), logits(model))
    with pytest.raises(sw.CheckpointError, match="set_adapter"):
        sw.export(tmp_path, model, lora="adapter")


def test_lora_inside_a_plain_module_merges(tmp_path):
    inner = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), peft.LoraConfig(target_modules=["0"]))
    model, plain = perturb(nn.Sequential(inner)), nn.Sequential(nn.Sequential(nn.Linear(4, 4)))
    sw.export(tmp_path, model)
    plain.load_state_dict(weights_in(tmp_path))
    torch.testing.assert_close(plain(torch.eye(4)), model(torch.eye(4)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "Only LoRA.*PROMPT_TUNING"),
        (peft.IA3Config(), "Only LoRA.*IA3"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3], **ATTENTION), "cannot merge.*q_proj"),
    ],
)
def test_what_cannot_be_merged_is_refused(tmp_path, config, message):
    with pytest.raises(sw.CheckpointError, match=message):
        sw.export(tmp_path, peft.get_peft_model(build("llama"), config))


@pytest.mark.parametrize("writer", ["shardwise", "transformers"])
def test_an_adapter_goes_beside_its_base_and_deletes_nothing(tmp_path, writer):
    model, base = trained("linear"), build("tied")
    sw.export(tmp_path, base, max_file_bytes=10_000) if writer == "shardwise" else base.save_pretrained(tmp_path)
    before = bytes_in(tmp_path)
    for _ in range(2):
        sw.export(tmp_path, model, lora="adapter")
    assert before.items() < bytes_in(tmp_path).items()
    torch.testing.assert_close(logits(reopen("tied", tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [("merged", "adapter", "not this adapter's base"), ("adapter", "merged", "holds an adapter")],
)
def test_an_adapter_and_a_merged_export_never_share_a_folder(tmp_path, first, second, message):
    model = trained("linear")
    sw.export(tmp_path, model, lora=first)
    before = bytes_in(tmp_path)
    with pytest.raises(sw.CheckpointError, match=message):
        sw.export(tmp_path, model, lora=second)
    assert bytes_in(tmp_path) == before


def test_a_merge_that_overflows_is_refused(tmp_path):
    model = trained("linear")
    for name, param in model.named_parameters():
        if "lora_" in name:
            nn.init.constant_(param, 1e30)
    with pytest.raises(sw.CheckpointError, match="NaN or infinity"):
        sw.export(tmp_path, model)


@pytest.mark.parametrize("other", ["another layer", "another model", "pickled"])
def test_an_adapter_is_refused_beside_weights_that_are_not_known_to_be_its_base(tmp_path, other):
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(target_modules=["q_proj"]))
    base = build("mixtral" if other == "another model" else "llama")
    nn.init.normal_(base.model.layers[0].self_attn.o_proj.weight)
    torch.save({}, tmp_path / "pytorch_model.bin") if other == "pickled" else base.save_pretrained(tmp_path)
    with pytest.raises(sw.CheckpointError, match="not this adapter's base"):
        sw.export(tmp_path, model, lora="adapter")
