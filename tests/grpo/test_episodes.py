"""Episodes with tools: TRL's on the same turns, and the plain model's log-probabilities from a real engine."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers

import shardwise as sw
from shardwise import ShardwiseError
from shardwise.grpo.episodes import run_episodes
from shardwise.grpo.reward import Rewards
from shardwise.grpo.tool_format import ToolFormat
from shardwise.grpo.tools import Tools
from shardwise.grpo.user_code import UserFunction
from shardwise.rollout import Completion
from shardwise.train.data import read_prompts
from tests.data.support import TOOLS, byte_tokenizer, json_lines, result, user
from tests.data.test_vendor_templates import FOLDER, VENDORS, tokenizer_for

SOURCE = '''
import asyncio
from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward

def divide(a: int, b: int):
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a // b

async def repeat(text: str, times: int):
    """Repeats.

    Args:
        text: What to repeat.
        times: How often.
    """
    await asyncio.sleep(0)
    return text * times

seen = []
def spy(trainer_state, log_extra, log_metric, **given):
    seen.append(given)
    return given["level"]

repetition, overlong = get_repetition_penalty_reward(2), get_soft_overlong_punishment(400, 380)
'''
REWARDS = {"spy": 2.0, "think_format_reward": 1.0, "repetition": 0.5, "overlong": 1.0}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


DIVIDE = call("divide", a=6, b=3)
TURNS = {
    "answers at once": ["<think>hm</think> 2"],
    "calls twice": [f"<think>\nwhy\n</think>\n\nSo {DIVIDE}", call("repeat", text="é", times=2), "2"],
    "makes two calls": [f"{DIVIDE}\n{call('repeat', text='x', times=3)}", "2"],
    "meets an exception": [call("divide", a=1, b=0), call("repeat", text="x", times="y"), "Oh"],
    "names no tool": [call("multiply"), "Oh"],
    "gives other arguments": [call("divide", c=1), '<tool_call>{"name": "divide", "arguments": 3}</tool_call>', "Oh"],
    "breaks its JSON": ['<tool_call>\n{"name": "divide",\n</tool_call>'],
    "gives no name": ['<tool_call>{"arguments": {}}</tool_call>'],
    "runs out of turns": [DIVIDE] * 3,
    "runs out of tokens": [DIVIDE, "a" * 400],
    "gets too long a result": [call("repeat", text="x", times=400)],
    "gets a flood": [call("repeat", text="x", times=110_000)],
}


class Script:
    """Stands in for a model, which no tiny one can do here: it writes what `TURNS` has for each question."""

    tp = 1

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer

    def turn(self, ids):
        text = self._tokenizer.decode(ids)
        turns = next(turns for question, turns in TURNS.items() if question in text)
        return self._tokenizer.encode(turns[text.count("<|im_start|>assistant") - 1] + "<|im_end|>")

    def generate(self, prompts, *, max_new_tokens, n=1, **options):
        drawn = [(index, self.turn(ids)) for index, ids in enumerate(prompts) for _ in range(n)]
        return [
            Completion(cut := ids[:max_new_tokens], [-1.0] * len(cut), index, "stop" if cut == ids else "length")
            for index, ids in drawn
        ]


def tiny_model(tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.1, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "own.py").write_text(SOURCE)
    return tmp_path


@pytest.mark.parametrize(("template", "names"), [("qwen3", ["divide", "repeat"]), ("qwen2_5", [])])
def test_episodes_and_rewards_are_trls(folder, template, names):
    import datasets
    import trl

    def function(name):
        return UserFunction("", f"{folder}/own.py:{name}", "").function

    def new_tokenizer():
        tokenizer = tokenizer_for(template)
        tokenizer.eos_token = tokenizer.pad_token = "<|im_end|>"
        return tokenizer

    rows = [{"prompt": [user(question)], "level": at % 3 or None} for at, question in enumerate(TURNS)]
    (folder / "p.jsonl").write_text(json_lines(rows))
    tokenizer, tools = new_tokenizer(), Tools([f"{folder}/own.py:{name}" for name in names])
    prompts = read_prompts(str(folder / "p.jsonl"), tokenizer, most_tokens=None, tools=tools.schemas).items
    limits = {"max_new_tokens": 400, "max_turns": 3, "stop_tokens": [tokenizer.eos_token_id]}
    script = Script(tokenizer)
    episodes = run_episodes(script, tokenizer, prompts, range(len(rows)), tools=tools, generations=2, **limits)
    rewards = Rewards([f"{folder}/own.py:{name}" for name in REWARDS], list(REWARDS.values()))
    scores = rewards.score(episodes, steps_done=0, total_steps=1, steps_per_epoch=1)

    options = {"max_completion_length": 400, "max_tool_calling_iterations": 2, "num_generations": 2}
    options["per_device_train_batch_size"] = len(episodes)
    peer = trl.GRPOTrainer(
        tiny_model(tokenizer),
        list(map(function, REWARDS)),
        trl.GRPOConfig(str(folder / "out"), use_cpu=True, bf16=False, report_to=[], **options),
        datasets.Dataset.from_list(rows),
        processing_class=new_tokenizer(),
        tools=list(map(function, names)),
    )
    peer._generate_single_turn = lambda ids, *args, **kwargs: (list(map(script.turn, ids)), None, None)
    batch = peer._generate_and_score_completions([row for row in rows for _ in range(2)])

    ours, theirs = function("spy").__globals__["seen"]
    assert ours == theirs
    for at, episode in enumerate(episodes):
        prompt, rest = (batch[f"{part}_mask"][at].bool() for part in ("prompt", "completion"))
        ids = [*batch["prompt_ids"][at, prompt].tolist(), *batch["completion_ids"][at, rest].tolist()]
        mask = batch.get("tool_mask", batch["completion_mask"])[at, rest]
        assert episode.trajectory.ids.tolist() == ids
        assert episode.trajectory.sampled.tolist() == [0] * int(prompt.sum()) + mask.tolist()
    table = torch.tensor([list(values) for values in peer._logs["rewards"].values()]).T
    np.testing.assert_allclose(list(scores.figures.values()), table.T, rtol=1e-6)
    np.testing.assert_allclose(scores.totals, (table * torch.tensor([*REWARDS.values()])).nansum(1), atol=1e-6)
    if names:
        calls, failures = (sum(getattr(each, key) for each in episodes) for key in ("tool_calls", "tool_failures"))
        logged = [peer._metrics["eval"][f"tools/{key}_frequency"][0] for key in ("call", "failure")]
        assert [calls / len(episodes), failures / calls] == pytest.approx(logged)
        assert [each.trajectory.is_truncated for each in episodes[::2]] == [False] * 9 + [True] * 3
        assert (episodes[2].last_turn, episodes[2].turns) == ("2", 3) and "éé" in episodes[2].text


def word_tokenizer():
    """Some of its few tokens are whole calls, so a random model makes them."""
    calls = [call("divide", a=6, b=b) for b in (0, 2, 3)] + [call("repeat", text="a ", times=4)]
    words = ["<unk>", "<|im_start|>", "<|im_end|>", "a", "b", "2", "3", *calls]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(words[1:3])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.chat_template = (FOLDER / "qwen2_5.jinja").read_text()
    return tokenizer


def play(folder, prompts, tp, tool="divide"):
    tokenizer = word_tokenizer()
    tools = Tools([f"{folder}/own.py:{name}" for name in (tool, "repeat")])
    rank, size = (dist.get_rank(), dist.get_world_size()) if tp > 1 else (0, 1)
    seeds = [100 * at for at in range(len(prompts))] if rank == size - 1 else []  # The other rank has nothing to do.
    model = sw.shard(tiny_model(tokenizer)) if tp > 1 else tiny_model(tokenizer)
    options = {"generations": 6, "max_new_tokens": 36, "max_turns": 3, "stop_tokens": [tokenizer.eos_token_id]}
    with sw.Rollout(model, tp=tp) as rollout:
        try:
            return run_episodes(rollout, tokenizer, prompts[: len(seeds)], seeds, tools=tools, **options)
        except ShardwiseError as error:
            return str(error)


def test_a_real_engines_episodes_do_not_depend_on_the_batch_or_the_ranks(folder, ranks):
    (folder / "own.py").write_text(SOURCE.replace("from trl", "#").partition("seen =")[0])
    (folder / "p.jsonl").write_text(json_lines({"prompt": [user(text)]} for text in ("a", "b b a", "a b")))
    tokenizer = word_tokenizer()
    prompts = list(read_prompts(str(folder / "p.jsonl"), tokenizer, most_tokens=None, tools=TOOLS).items)
    episodes, model = play(folder, prompts, 1), tiny_model(tokenizer)
    for episode in episodes:
        ids, sampled = torch.tensor(episode.trajectory.ids), episode.trajectory.sampled
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[sampled[1:], 0]
        assert episode.trajectory.engine_logprobs == pytest.approx(logprobs.tolist(), abs=1e-5)
        assert len(episode.completion_ids) <= 36 and sampled[-1]
    assert {each.turns for each in episodes} == {1, 2, 3} and any(each.tool_failures for each in episodes)
    assert any(each.turns > 1 and len(each.completion_ids) == 36 for each in episodes)

    expected = [each.completion_ids for each in episodes]
    assert [each.completion_ids for each in play(folder, prompts[:1], 1)] == expected[:6]
    idle, busy = ranks.run(2, play, folder, prompts, 2)
    assert not idle and [each.completion_ids for each in busy] == expected

    picture = "[{'type': 'image', 'image': None}]"
    (folder / "own.py").write_text((folder / "own.py").read_text().replace("a // b", picture))
    first, second = ranks.run(2, play, folder, prompts, 2)
    assert first == second and "returned image content" in first and "on rank 1" in first


FAMILIES = ["deepseekv3", "gemma4", "glm4moe", "gptoss", "llama3_1", "qwen3_5_think"]


@pytest.mark.parametrize(
    "name", FAMILIES + [pytest.param(name, marks=pytest.mark.slow) for name in VENDORS if name not in FAMILIES]
)
def test_results_are_written_as_trl_writes_them(name):
    from trl import GRPOTrainer
    from trl import chat_template_utils as utils

    tokenizer = tokenizer_for(name)
    try:
        is_known = utils.supports_tool_calling(tokenizer) and utils.add_response_schema(tokenizer_for(name))
    except ValueError:
        is_known = False
    try:
        ours = ToolFormat(tokenizer, TOOLS, {})
    except ShardwiseError:
        assert not is_known
        return
    is_fit = utils.is_chat_template_prefix_preserving(tokenizer)
    peer = SimpleNamespace(
        _is_vlm=False,
        _tokenizer=tokenizer,
        processing_class=tokenizer,
        chat_template=None if is_fit else utils.get_training_chat_template(tokenizer),
        chat_template_kwargs={},
        eos_token_ids=tokenizer.convert_tokens_to_ids(["<|observation|>"]),
    )
    for results in ([result("A")], [result("A"), result("B")]):
        assert ours.results(results) == GRPOTrainer._get_tool_suffix_ids(peer, results)


def test_a_prompts_options_for_the_template_hold_in_later_turns(folder):
    rows = [{"prompt": [user("calls twice")], "chat_template_kwargs": {"enable_thinking": on}} for on in (True, False)]
    (folder / "p.jsonl").write_text(json_lines(rows))
    tokenizer, tools = tokenizer_for("qwen3"), Tools([f"{folder}/own.py:divide"])
    prompts = read_prompts(str(folder / "p.jsonl"), tokenizer, most_tokens=None).items
    ends = [tokenizer.decode(tools.format_for(tokenizer, each.options).results([result("A")])) for each in prompts]
    assert ends[1] == ends[0] + "<think>\n\n</think>\n\n"


def test_without_trl_calls_are_read_by_the_tokenizers_or_transformers_response_template(monkeypatch):
    from trl.chat_template_utils import llama3_template

    monkeypatch.setitem(sys.modules, "trl.chat_template_utils", None)
    for name in ("qwen2_5", "qwen3_5_think", "gemma4"):
        ToolFormat(tokenizer_for(name), TOOLS, {})
    tokenizer = tokenizer_for("llama3_1")
    with pytest.raises(ShardwiseError, match="pip install trl"):
        ToolFormat(tokenizer, TOOLS, {})
    tokenizer.response_template = llama3_template
    ToolFormat(tokenizer, TOOLS, {})


def test_bad_tools_and_templates_are_refused(folder):
    (folder / "bare.py").write_text("def f(x): ...")
    with pytest.raises(ShardwiseError, match=r"cannot describe f .* docstring"):
        Tools([f"{folder}/bare.py:f"])
    with pytest.raises(ShardwiseError, match="Two of the tools are named divide"):
        Tools([f"{folder}/own.py:divide"] * 2)
    plain = tokenizer_for("smollm2")
    for tokenizer in (plain, byte_tokenizer()):
        with pytest.raises(ShardwiseError, match="needs a chat template that writes tool calls"):
            Tools([f"{folder}/own.py:divide"]).check(tokenizer)
    Tools([]).check(plain)


def test_what_a_tool_returns_becomes_text(folder):
    (folder / "run.py").write_text('def run(code: str):\n    """Runs.\n\n    Args:\n        code: It.\n    """\n')
    with (folder / "run.py").open("a") as file:
        file.write("    return eval(code)")
    codes = {
        "None": "None",
        "[1, 2]": "[1, 2]",
        "[{'type': 'text', 'text': 'a'}] * 2": "aa",
        "chr(0xD800)": r"\ud800",
        "__import__('sys').exit(3)": "{'error': '3'}",
    }
    results = Tools([f"{folder}/run.py:run"]).run([{"name": "run", "arguments": {"code": code}} for code in codes])
    assert [each.message["content"] for each in results] == list(codes.values())


def test_async_tools_run_together_and_results_keep_the_order_of_the_calls(folder):
    waiting = SOURCE.replace("asyncio.sleep(0)", "asyncio.wait_for(both.wait(), 20)") + "both = asyncio.Barrier(2)"
    (folder / "own.py").write_text(waiting)
    repeat = {"name": "repeat", "arguments": {"text": "a", "times": 2}}
    calls = [repeat, {"name": "divide", "arguments": {"a": 6, "b": 2}}, repeat]
    results = Tools([f"{folder}/own.py:{name}" for name in ("divide", "repeat")]).run(calls)
    assert [each.message["content"] for each in results] == ["aa", "3", "aa"]
