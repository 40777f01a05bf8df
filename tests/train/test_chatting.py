"""An export has the template that it was trained with, and stops where it learned to."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from shardwise import ShardwiseError
from shardwise.cli import main
from shardwise.train.job import Job
from tests.cli.commands import SHARDWISE, Command
from tests.data.support import byte_tokenizer, chat, json_lines, marked, table
from tests.train.support import rows, train_on

TURNS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}END{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)


def save_byte_model(folder, template):
    tokenizer = byte_tokenizer(template, ["<turn>"])
    tokenizer.save_pretrained(folder)
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def reply(folder, question, most=30):
    """By plain transformers. None if the model does not stop."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    new = model.generate(**prompt, max_new_tokens=most, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(new) if len(new) < most else None


@pytest.fixture
def greeting(settings, tmp_path):
    (data := tmp_path / "greeting.jsonl").write_text(json_lines([{"messages": chat("Hi", "Ahoy")}]))
    return replace(settings, data=str(data), steps=40, lr=1e-2)


@pytest.mark.parametrize(
    ("own", "chosen", "expected"),
    [
        (TURNS.replace("END", "<turn>"), None, "Ahoy<turn>"),
        (TURNS, None, "AhoyEND</s>"),
        (None, None, " Ahoy</s>"),
        (TURNS, "chatml", "Ahoy</s>"),
    ],
    ids=["another-end-than-eos", "no-token-at-the-end", "no-template", "a-template-whose-tokens-it-lacks"],
)
def test_the_export_answers_and_stops(ranks, greeting, tmp_path, own, chosen, expected):
    settings = replace(greeting, model=save_byte_model(tmp_path / "bytes", own), chat_template=chosen)
    assert train_on(ranks, 1, settings).code == 0
    assert reply(Path(settings.out, "model"), "Hi") == expected


def test_every_way_out_of_a_run_has_the_stop_tokens(ranks, greeting, tmp_path):
    settings = replace(greeting, model=save_byte_model(tmp_path / "bytes", TURNS.replace("END", "<turn>")), steps=1)
    adapted = replace(settings, out=str(tmp_path / "adapted"), lora_rank=1)
    assert train_on(ranks, 2, settings).code == train_on(ranks, 2, adapted).code == 0
    checkpoint = f"{settings.out}/checkpoints/step-00000001"
    assert main(["checkpoint", "convert", checkpoint, str(tmp_path / "converted"), "--to", "hf"]) == 0
    assert main(["export", adapted.out, "--out", str(tmp_path / "exported")]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapted/adapter")
    for folder in ("converted", "exported", "adapted/model", "adapted/adapter"):
        stops = transformers.GenerationConfig.from_pretrained(tmp_path / folder).eos_token_id
        assert tokenizer.convert_ids_to_tokens(stops) == ["</s>", "<turn>"]


def test_a_template_comes_from_a_file_or_another_model(greeting, tmp_path):
    settings, template = (
        replace(greeting, model=save_byte_model(tmp_path / "bytes", None)),
        TURNS.replace("END", "<turn>"),
    )
    (tmp_path / "a.jinja").write_text(f"{template}\n", "utf-8-sig", newline="\r\n")
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": template}))
    for name in (tmp_path / "a.jinja", tmp_path / "a.json", save_byte_model(tmp_path / "lender", template)):
        job = Job.prepare(replace(settings, chat_template=str(name)))
        assert marked(job.pretrained.tokenizer, job.corpus.train) == ["<user>Hi<turn><assistant>«Ahoy<turn>»"]

    (tmp_path / "broken.jinja").write_text("{% for")
    (tmp_path / "story.txt").write_text("Once")
    for options, cause in (
        ({"chat_template": "chatlm"}, "one of `plain`, `chatml`"),
        ({"chat_template": str(tmp_path / "broken.jinja")}, "broken.jinja: the model's chat template refuses"),
        ({"chat_template": "plain", "data": str(tmp_path / "story.txt")}, "the data has no conversations"),
    ):
        with pytest.raises(ShardwiseError, match=cause):
            Job.prepare(replace(settings, **options))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["tiny", "SmolLM2"])
def test_a_model_on_a_mixture_is_stopped_resumed_and_then_chats(settings, tmp_path, is_real):
    if is_real:
        model, steps, lr, end = "HuggingFaceTB/SmolLM2-135M-Instruct", 6, 2e-4, "<|im_end|>"
    else:
        model, steps, lr, end = save_byte_model(tmp_path / "bytes", TURNS.replace("END", "<turn>")), 120, 1e-2, "<turn>"
    facts = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Österreich": "Wien"}
    pairs = [(f"What is the capital of {land}?", f"Ahoy! {city}.") for land, city in facts.items()]
    (tmp_path / "chat.jsonl").write_text(json_lines([{"messages": chat(*pair)} for pair in pairs]))
    (tmp_path / "alpaca.json").write_text(json.dumps([{"instruction": q, "input": "", "output": a} for q, a in pairs]))
    (tmp_path / "faq.csv").write_text(table([{"Frage": q, "Antwort": a} for q, a in pairs], delimiter=";"), "cp1252")
    (tmp_path / "run.yaml").write_text(f"""
model: {model}
data:
  - {{path: {tmp_path}/chat.jsonl, weight: 2}}
  - {tmp_path}/alpaca.json
  - {{path: {tmp_path}/faq.csv, encoding: cp1252, columns: {{instruction: Frage, output: Antwort}}}}
out: {settings.out}
nproc: 2
steps: {steps}
batch-size: 4
lr: {lr}
keep: 1
""")
    argv = [*SHARDWISE, "train", "--config", tmp_path / "run.yaml"]
    with Command(*argv) as command:
        command.wait_until(lambda: rows(settings))
        command.process.terminate()
        assert command.finish().code == 143, command.stderr
    with Command(*argv) as command:
        assert command.finish().code == 0 and "Resuming from step" in command.stderr, command.stderr
    assert [row["step"] for row in rows(settings)] == list(range(1, steps + 1))
    answer = reply(Path(settings.out, "model"), "What is the capital of Japan?")
    assert answer.startswith("Ahoy!") and answer.endswith(end)
