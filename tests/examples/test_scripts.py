"""Every example, on real ranks and a tiny model."""

import re

import pytest
import torch
import transformers

from examples import demo, grpo_demo
from tests.examples.manual import FOR_LOOKING_UP, lines_to_run
from tests.examples.support import ROOT, as_main, shardwise

SCRIPTS = sorted(path.name for path in (ROOT / "examples").glob("*.py"))
WITH_THEIR_OWN_TEST = {
    *("plain_loop.py", "hf_trainer.py", "inference.py", "rollouts.py", "demo.py", "wan_inference.py"),
    *("grpo_demo.py", "grpo_reward.py", "recovery_demo.py"),
}


def launch(folder, script, *argv):
    return shardwise(folder, "run", "--nproc", 2, f"examples/{script}", *argv)


def test_the_index_lists_every_example():
    index = (ROOT / "examples/README.md").read_text()
    assert [name for name in SCRIPTS if f"]({name})" not in index] == []


def test_every_example_is_run_here_or_by_the_manuals_test():
    pages = [path.name for path in (ROOT / "docs").glob("*.md") if path.name not in FOR_LOOKING_UP]
    words = {word for page in pages for line in lines_to_run(page) for word in line.split()}
    assert [name for name in SCRIPTS if name not in WITH_THEIR_OWN_TEST and f"examples/{name}" not in words] == []


def test_the_plain_loop_learns_and_resumes_at_another_world_size(ranks, clone):
    def losses(count, *argv):
        printed = ranks.run(count, as_main, clone, "plain_loop.py", *argv)[0]
        return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]

    alone = losses(1, "--out", "alone")
    assert len(alone) == 4 and alone[-1] < alone[0] / 2
    assert losses(2, "--steps", 20) + losses(1) == pytest.approx(alone, abs=2e-4)  # It prints four decimals.


def test_the_trainer_saves_a_model_that_has_learned(clone, tiny):
    launch(clone, "hf_trainer.py", tiny, "--steps", 3)
    before, after = map(transformers.AutoModelForCausalLM.from_pretrained, (tiny, clone / "runs/hf-trainer"))
    unknown = torch.ones(1, 8, dtype=torch.long)  # All that the tiny vocabulary makes of the sample.
    assert after(unknown, labels=unknown).loss < before(unknown, labels=unknown).loss


def test_inference_gives_the_replies_of_a_plain_model(ranks, clone, tiny):
    prompts = ["w1 w2", "w3", "w4 w5 w6"]
    printed = "".join(ranks.run(2, as_main, clone, "inference.py", tiny, *prompts, "--max-new-tokens", 6))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    model, expected = transformers.AutoModelForCausalLM.from_pretrained(tiny), []
    for prompt in prompts:
        inputs = tokenizer(f"<user> {prompt} <end> <assistant>", return_tensors="pt").input_ids
        tokens = model.generate(inputs, max_new_tokens=6, do_sample=False)[0, inputs.shape[1] :]
        expected.append(f"{prompt!r} -> {tokenizer.decode(tokens, skip_special_tokens=True)!r}")
    assert sorted(printed.splitlines()) == expected


def test_rollouts_report_a_reward_for_each_step(ranks, clone, tiny):
    printed = ranks.run(2, as_main, clone, "rollouts.py", tiny, "--steps", 2)[0]
    assert len(re.findall(r"step \d: reward 0\.\d\d", printed)) == 2


@pytest.mark.slow
def test_the_demo_trains_and_shows_replies(tiny, tmp_path, monkeypatch, capsys):
    out = str(tmp_path / "demo")
    command = demo.COMMAND.replace(demo.MODEL, str(tiny)).replace(demo.OUT, out)
    monkeypatch.chdir(tmp_path)  # So that its own change of folder is undone.
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    for name, value in {"MODEL": str(tiny), "OUT": out, "COMMAND": command}.items():
        monkeypatch.setattr(demo, name, value)
    assert demo.main() == 0
    assert capsys.readouterr().out.count("After:") == len(demo.QUESTIONS)


@pytest.mark.slow
def test_the_grpo_demo_reports_its_rewards(tiny, tmp_path, monkeypatch, capsys):
    command = grpo_demo.COMMAND.replace(grpo_demo.MODEL, str(tiny))
    for name, path in {"PROMPTS": tmp_path / "prompts.jsonl", "OUT": tmp_path / "out"}.items():
        command = command.replace(f" {getattr(grpo_demo, name)} ", f" {path} ")
        monkeypatch.setattr(grpo_demo, name, path)
    monkeypatch.setattr(grpo_demo, "COMMAND", command)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("sys.argv", ["grpo_demo.py", "--steps", "2"])
    assert grpo_demo.main() == 0
    assert "Mean reward" in capsys.readouterr().out
