"""Which tokens a row gives, and which of them have a loss."""

from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from shardwise.train.data import PLAIN_CHAT_TEMPLATE, prepare, tokenizing
from tests.data.support import byte_tokenizer, chat, json_lines, marked, refusal

ROOT = Path(__file__).parents[2]
PROSE = (ROOT / "LICENSE").read_text().strip()


@pytest.fixture(scope="module")
def sentencepiece():
    """Like Llama 2's: it adds `<s>`, and a space at the start of a text."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([*PROSE.split(), "\n"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.fixture(params=["smollm", "gpt2", "sentencepiece"])
def subwords(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def samples(write):
    def samples(tokenizer, *rows, seq_len=512):
        return prepare(write("rows.jsonl", json_lines(rows)), tokenizer, seq_len=seq_len).train

    return samples


@pytest.mark.parametrize("seq_len", [2, 7, 128])
def test_windows_predict_every_token_of_a_long_text_once(seq_len, subwords, write, monkeypatch):
    monkeypatch.setattr(tokenizing, "_PIECE_CHARS", 300)
    monkeypatch.setattr(tokenizing, "_BATCH_CHARS", 1000)
    corpus = prepare(write("long.txt", PROSE), subwords, seq_len=seq_len)
    whole = [*subwords(PROSE, verbose=False).input_ids, subwords.eos_token_id]
    assert corpus.train[0].input_ids[0] == whole[0]
    assert np.concatenate([sample.labels[1:] for sample in corpus.train]).tolist() == whole[1:]
    assert set(corpus.train.lengths[:-1]) == {seq_len}
    assert 2 <= corpus.train.lengths[-1] <= seq_len


def test_a_text_with_nowhere_to_cut_loses_nothing(samples, gpt2, monkeypatch):
    monkeypatch.setattr(tokenizing, "_PIECE_CHARS", 101)
    text = "今日は晴れ" * 99 + "ab" * 333
    windows = samples(gpt2, {"text": text}, seq_len=50)
    assert gpt2.decode([windows[0].input_ids[0], *(t for w in windows for t in w.labels[1:])]) == text + "<|endoftext|>"


@pytest.mark.parametrize(
    "prompt, completion",
    [("under this", " License"), ("under this ", "License"), ("the Lic", "ense"), ("the Work\n", "\n\nand")],
)
def test_no_token_is_part_prompt_and_part_completion(prompt, completion, subwords, samples):
    (sample,) = samples(subwords, {"prompt": prompt, "completion": completion})
    assert sample.input_ids[sample.labels == -100].tolist() == subwords(prompt).input_ids
    assert subwords.decode(sample.input_ids, skip_special_tokens=True) == prompt + completion
    assert sample.labels[-1] == subwords.eos_token_id


def test_special_tokens_in_the_text_are_not_doubled(samples, sentencepiece):
    (sample,) = samples(sentencepiece, {"text": "<s> the Work</s>"})
    assert sample.input_ids.tolist() == sentencepiece("<s> the Work</s>", add_special_tokens=False).input_ids


def test_loss_is_on_each_answer_and_its_end_of_turn(samples, smollm):
    # The answers also occur in the questions and in the template's own words.
    messages = [{"role": "system", "content": "Be brief."}, *chat("Say assistant", "assistant", "Hi", "Hi", "Bye")]
    rows = samples(smollm, {"messages": messages})
    assert rows[0].input_ids.tolist() == smollm.apply_chat_template(messages, return_dict=False)
    assert marked(smollm, rows) == [
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nSay assistant<|im_end|>\n"
        "<|im_start|>assistant\n«assistant<|im_end|>»\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\n«Hi<|im_end|>»\n<|im_start|>user\nBye<|im_end|>\n"
    ]


def test_an_answer_that_would_merge_with_its_header_follows_the_generation_prompt(samples, smollm):
    messages = chat("Hi", "\n\n  indented")
    (sample,) = samples(smollm, {"messages": messages})
    prompt = smollm.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
    assert sample.input_ids[: len(prompt)].tolist() == prompt
    assert smollm.decode(sample.labels[sample.labels != -100]) == "\n\n  indented<|im_end|>"


def test_without_a_template_conversations_are_plain_and_the_notes_say_so(write, gpt2):
    messages = chat("Hi", "Hello", "Bye", "Goodbye")
    corpus = prepare(write("a.jsonl", json_lines([{"messages": messages}])), gpt2, seq_len=64)
    assert marked(gpt2, corpus.train) == [
        "User: Hi\nAssistant:« Hello<|endoftext|>»\nUser: Bye\nAssistant:« Goodbye<|endoftext|>»\n"
    ]
    expected = gpt2.apply_chat_template(messages, chat_template=PLAIN_CHAT_TEMPLATE, return_dict=False)
    assert corpus.train[0].input_ids.tolist() == expected
    assert "no chat template" in corpus.notes[1]
    assert gpt2.chat_template is None


def turns(user, assistant, prompt=""):
    return (
        f"{{% for m in messages %}}{{% if m.role == 'assistant' %}}{assistant}{{% else %}}{user}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


MARKERS = ["<u>", "<a>", "<end>", "<end-call>", "<think>", "</think>", "<tool>"]
TEMPLATES = {
    "trims and pads": (
        turns("[{{ m.content }}]", " {{ m.content | trim }} </s>"),
        chat("q", " a\n", "r", "b"),
        "[q]« a </s>»[r]« b </s>»",
    ),
    "has no generation prompt": (
        turns("<u>{{ m.content }}", "<a>{{ m.content }}<end>"),
        chat("q", "a"),
        "<u>q<a>«a<end>»",
    ),
    "ends the text with another token": (
        turns("<u>{{ m.content }}", "<a>{{ m.content }}<end> {{ eos_token if loop.last }}", "<a>"),
        chat("q", "a", "r", "b"),
        "<u>q<a>«a<end>» <u>r<a>«b<end>» </s>",
    ),
    "ends a turn with plain text": (
        turns("Q:{{ m.content }}|", "A:{{ m.content }} END ", "A:"),
        chat("q", "a", "r", "b"),
        "Q:q|A:«a END» Q:r|A:«b END» ",
    ),
    "ends a turn with nothing": (
        turns("Q:{{ m.content }} ", "A:{{ m.content }} ", "A:"),
        chat("q", "a", "r", "b"),
        "Q:q A:«a» Q:r A:«b</s>»",
    ),
    "has generation markers": (
        turns("<u>{{ m.content }}", "<a>{% generation %}{{ m.content }}<end>{% endgeneration %}", "<a>"),
        chat("q", "a"),
        "<u>q<a>«a<end>»",
    ),
    "keeps only the last turn's reasoning": (
        turns(
            "<u>{{ m.content }}",
            "<a>{% set parts = m.content.split('|') %}"
            "{% if loop.last %}<think>{{ parts[:-1] | join }}</think>{% endif %}{{ parts[-1] }}<end>",
            "<a>",
        ),
        chat("q", "why|a", "r", "so|b"),
        "<u>q<a>«<think>why</think>a<end>»||<u>q<a>a<end><u>r<a>«<think>so</think>b<end>»",
    ),
    "writes tool calls": (
        turns(
            "<u>{{ m.content }}",
            "<a>{% if m.tool_calls is defined %}<tool>{{ m.tool_calls[0].name }}"
            "{{ m.tool_calls[0].arguments | tojson }}<end-call>"
            "{% else %}{{ m.content }}<end>{% endif %}",
            "<a>",
        ),
        [
            {"role": "user", "content": "q"},
            {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]},
            {"role": "tool", "content": "3"},
            {"role": "assistant", "content": "three", "tool_calls": None},
        ],
        "<u>q<a>«<tool>add{}<end-call>»<u>3<a>«three<end>»",
    ),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_template_that(kind, samples):
    template, messages, expected = TEMPLATES[kind]
    tokenizer = byte_tokenizer(template, MARKERS)
    assert marked(tokenizer, samples(tokenizer, {"messages": messages})) == expected.split("||")


def test_a_templates_refusal_names_the_line(write):
    tokenizer = byte_tokenizer(
        turns("{{ raise_exception('No') if m.content == '!' else m.content }}", "{{ m.content }}")
    )
    rows = [{"messages": chat("q", "a")}, {"messages": chat("!", "a")}]
    assert refusal(write("a.jsonl", json_lines(rows)), tokenizer).startswith(
        "a.jsonl, line 2: the model's chat template refuses this conversation (No)"
    )


def test_answers_in_a_prompt_or_of_weight_zero_have_no_loss(samples, tokenizer):
    messages = chat("q", "a", "r", "b")
    weighted = [messages[0], {**messages[1], "weight": 0}, *messages[2:]]
    rows = samples(tokenizer, {"prompt": messages[:3], "completion": messages[3:]}, {"messages": weighted})
    assert marked(tokenizer, rows) == ["User: q\nAssistant: a</s>\nUser: r\nAssistant:« b</s>»\n"] * 2


def test_notes_count_what_was_cut_dropped_or_assumed(write, tokenizer):
    rows = [
        {"prompt": "abc", "completion": "defg"},
        {"prompt": "abc", "completion": "defghijk"},
        {"prompt": "abcdefg", "completion": "hi"},
        {"prompt": "abcdefgh", "completion": "i"},
        {"prompt": "abc", "completion": " "},
        {"messages": chat("q")},
        {"text": "unused", "prompt": "", "completion": "e\u0301"},
    ]
    corpus = prepare(write("a.jsonl", json_lines(rows)), tokenizer, seq_len=8)
    assert marked(tokenizer, corpus.train) == ["abc«defg</s>»", "abc«defgh»", "abcdefg«h»", "e«\u0301</s>»"]
    assert corpus.notes[0] == "Read 7 rows from a.jsonl: 4 sequences, 28 tokens, loss on 14."
    assert set(corpus.notes[1:]) == {
        "Truncated 2 rows to --seq-len 8 (first: a.jsonl, line 2).",
        "Dropped 1 row whose answer starts past --seq-len 8 (a.jsonl, line 4).",
        "Dropped 1 row with an empty `completion` (a.jsonl, line 5).",
        "Dropped 1 row with no answer from the assistant (a.jsonl, line 6).",
        "Used `completion` and not `text` in 1 row with both (a.jsonl, line 7).",
        "Kept 1 row with an empty `prompt` (a.jsonl, line 7).",
        "Kept 1 row with accents as separate characters (NFD), unlike typed text (a.jsonl, line 7).",
    }


@pytest.mark.parametrize(
    "row, note",
    [
        ({"text": "padded\0\0"}, "with control characters"),
        ({"prompt": "\x1b[32mgreen", "completion": "a"}, "with control characters"),
        ({"text": "copied\xa0from\xa0a\xa0page"}, "with no-break spaces"),
        ({"messages": chat(None, "a")}, "with an empty message from the user"),
    ],
)
def test_leftovers_of_an_export_are_kept_and_counted(row, note, write, tokenizer):
    corpus = prepare(write("a.jsonl", json_lines([{"text": "a\ttab\r\n"}, row])), tokenizer, seq_len=64)
    assert len(corpus.train) == 2
    (kept,) = (each for each in corpus.notes if each.startswith("Kept"))
    assert kept.startswith(f"Kept 1 row {note}") and kept.endswith("(a.jsonl, line 2).")


def test_if_no_answer_fits_the_cure_is_a_longer_sequence(smollm):
    assert refusal(str(ROOT / "examples/sample-chat.jsonl"), smollm, seq_len=16).endswith("Raise --seq-len.")


def test_the_demo_sample_is_used_whole(smollm):
    corpus = prepare(str(ROOT / "examples/sample-chat.jsonl"), smollm, seq_len=128)
    assert (len(corpus.train), len(corpus.held_out), len(corpus.notes)) == (60, 0, 1)
    for sample, length in zip(corpus.train, corpus.train.lengths, strict=True):
        assert sample.input_ids.dtype == sample.labels.dtype == np.int64
        assert len(sample.input_ids) == len(sample.labels) == length
        assert smollm.decode(sample.labels[sample.labels != -100]).startswith("Ahoy!")
