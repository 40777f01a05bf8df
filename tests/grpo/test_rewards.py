"""Reward functions in each form, good and bad. `test_episodes.py` holds what TRL's form is given to TRL itself."""

import json
import math
import os
import signal
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import xxhash

from shardwise import ShardwiseError
from shardwise.grpo.episodes import episodes_of
from shardwise.grpo.reward import Rewards
from shardwise.launch.signals import StopRequest
from shardwise.rollout import Completion
from shardwise.train.data import read_prompts
from tests.data.support import byte_tokenizer, json_lines, table, user

TOKENIZER = byte_tokenizer()
ROW = {"prompt": "Two and two?", "answer": [4]}
VERL_ROW = {
    "data_source": "sums",
    "prompt": [user("Two and two?")],
    "method": "a column",
    "reward_model": {"style": "rule", "ground_truth": "4"},
    "extra_info": {"index": 7},
}
NONE = pytest.approx(math.nan, nan_ok=True)


@pytest.fixture
def load(tmp_path):
    def load(source, names="f", weights=()):
        (tmp_path / "score.py").write_text(source)
        return Rewards([f"{tmp_path}/score.py:{name}" for name in names], weights)

    return load


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Episodes with each of `answers` for each row."""
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))

    def ask(rows=(ROW,), answers=("four",), name="p.jsonl", check=None):
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
        else:
            (tmp_path / name).write_text(table(rows) if name.endswith(".csv") else json_lines(rows))
        prompts = read_prompts(str(tmp_path / name), TOKENIZER, most_tokens=None, check=check).items
        drawn = [TOKENIZER.encode(f"{answer}</s>") for answer in answers]
        completions = [Completion(ids, [0.0] * len(ids), at, "stop") for at in range(len(rows)) for ids in drawn]
        return episodes_of(completions, prompts, TOKENIZER)

    return ask


def scores(rewards, episodes):
    return rewards.score(episodes, steps_done=3, total_steps=10, steps_per_epoch=2)


@pytest.mark.parametrize(
    "source",
    [
        "def f(completion): return len(completion)",
        "def f(completion, prompt, /): return len(completion) * prompt.endswith('?')",
        "def f(prompt, completion, *, Answer, extra=0): return Answer.pop() + extra",
        "def f(completion, **columns): return columns['answer'][0]",
        "def f(completion, row): return row['answer'][0]",
        "def f(completion, completion_messages): return len(completion_messages[0]['content'])",
        "import torch\nf = lambda completion: torch.tensor([4.0])",
        "import dataclasses\n@dataclasses.dataclass\nclass F:\n    x: 'int'\n"
        "    def __call__(self, completion): return self.x\nf = F(4)",
        "async def f(completion): return {'score': 4}",
        "def f(prompts, completions, answer, **kwargs): return [each.pop() for each in answer]",
        "async def f(**kwargs): return map(len, kwargs['completions'])",
        "import torch\ndef f(completion_ids): return torch.tensor([[len(ids) - 1] for ids in completion_ids])",
        "def f(completions, trainer_state): return [trainer_state.global_step + 1] * len(completions)",
        "def f(solution_str, answer=4): return answer",
        "def f(solution_strs, extra_infos): return [{'score': len(each)} for each in solution_strs]",
    ],
)
def test_ways_to_write_a_reward(load, ask, source):
    episodes = ask(answers=["four"] * 2)
    assert scores(load(source), episodes).totals == [4.0, 4.0]
    assert episodes[0].prompt.columns["answer"] == [4]
    assert scores(load(source), []).figures == {"f": []}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(:", "SyntaxError.*line 1"),
        ("\nimport not_installed", "ModuleNotFoundError.*score.py, line 2"),
        ("raise SystemExit(0)", "loading .* raised SystemExit"),
        ("f = 3\ndef g(completion): ...", "has no function f. It defines `g`"),
        ("def f(question, answer): ...", "no parameter named `completion`"),
        ("def f(completion, solution): ...", "p.jsonl, line 1: .* asks for `solution`"),
        ("def f(completions, solution): ...", "asks for `solution`, and no row has"),
        ("def f(solution_str, ground_truth): ...", "p.jsonl, line 1: .* in the column `reward_model`"),
        ("def f(solution_str, data_source): ...", "Add a column `data_source`"),
        ("def f(solution_str, answer): ...", "asks for `answer`.*functools.partial"),
        ("def f(completion):\n    return int(completion)", r"ValueError.*score.py, line 2.*`four`.*p.jsonl, line 1"),
        ("async def f(completion):\n    return int(completion)", "ValueError.*score.py, line 2"),
        ("def f(completion): raise SystemExit", "raised SystemExit"),
        ("async def f(completion): raise SystemExit", "raised SystemExit"),
        ("import asyncio\nasync def g(): exit()\nasync def f(completion): await asyncio.gather(g())", "SystemExit"),
        ("import asyncio\nasync def f(completion): raise asyncio.CancelledError", "raised CancelledError"),
        ("def f(completions, trainer_state): trainer_state.log_history", "AttributeError.*2 completions"),
        ("def f(completions): return 1.0", "not a list"),
        ("def f(completions): return map(int, completions)", "raised ValueError"),
        ("def f(completions): return [1.0]", "returned 1 reward for 2 completions"),
        ("def f(completions): return [1, 1e999]", "returned `inf`"),
        ("def f(completions, log_extra): return log_extra('x', [1]) or [1, 1]", "log_extra 1 value of `x`"),
        ("def f(solution_str): return None", "one finite number"),
        *(
            (f"def f(completion): return {value}", "returned .* one finite number")
            for value in ("float('nan')", "-float('inf')", "None", "'1'", "[1.0]", "1j", "10**400", "{'acc': 1}")
        ),
    ],
)
def test_bad_rewards(load, ask, source, message):
    with pytest.raises(ShardwiseError, match=message):
        scores(load(source), ask(answers=["four"] * 2))


SEVERAL = """
def f(completion): return {"score": len(completion), "is_long": len(completion) > 1, "seen": {completion}}

def g(completions, log_metric, log_extra, **kwargs):
    log_metric("rows", 2), log_metric("rows", 4), log_extra("level", kwargs["Level"])
    return kwargs["Level"]
"""


def test_functions_are_weighted_and_each_is_logged(load, ask):
    episodes = ask([ROW | {"Level": 10}, ROW], answers=["a", "bc"])
    both = scores(load(SEVERAL, "fg", [2, -0.5]), episodes)
    assert both.totals == [-3, -1, 2, 4]
    figures = {"f": [1, 2, 1, 2], "f/is_long": [0, 1, 0, 1], "g": [10, 10, NONE, NONE], "g/rows": [3] * 4}
    assert both.figures == figures
    assert json.loads(json.dumps(both.extras)) == {"f/seen": ["{'a'}", "{'bc'}"] * 2, "g/level": [10, 10, None, None]}
    assert scores(load(SEVERAL, "g"), episodes).totals == [10, 10, NONE, NONE]


def test_names_identities_and_weights(load, tmp_path):
    alone = f"f (file {xxhash.xxh32_hexdigest(SEVERAL.encode())})"
    assert load(SEVERAL).identity == load(SEVERAL, weights=[1]).identity == alone
    assert load(SEVERAL, "fg", [1, 2]).identity != load(SEVERAL, "fg").identity
    (tmp_path / "other.py").write_text(SEVERAL)
    specs = [f"{tmp_path}/{spec}" for spec in ("score.py:f", "other.py:f", "other.py:g")]
    assert Rewards(specs).names == ["score.f", "other.f", "g"]
    for names, weights, message in (
        ("fg", [1], "one weight for each"),
        ("ff", [], "has f twice"),
        ("f", [math.nan], "finite"),
        ("fg", [0, 0], "not only zeros"),
    ):
        with pytest.raises(ShardwiseError, match=message):
            load(SEVERAL, names, weights)


@pytest.mark.parametrize("name", ["p.parquet", "p.jsonl", "p.csv"])
def test_verls_rows(load, ask, name):
    source = """
def f(data_source, solution_str, ground_truth, extra_info=None, method="strict"):
    return {"score": solution_str == ground_truth, "got": [data_source, extra_info, method]}
def g(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    return [f(*each) for each in zip(data_sources, solution_strs, ground_truths, extra_infos)]
"""
    found = scores(load(source, "fg"), ask([VERL_ROW], ["4", "5"], name))
    assert found.totals == [2, 0]
    extra = {"index": 7, "num_turns": 2, "rollout_reward_scores": {}}
    assert found.extras == dict.fromkeys(["f/got", "g/got"], [["sums", extra, "strict"]] * 2)


def test_a_row_that_lacks_something_is_found_at_the_start_and_again_in_the_cache(load, ask):
    rows = [VERL_ROW] * 5 + [VERL_ROW | {"reward_model": {"style": "model"}}]
    for _ in range(2):
        with pytest.raises(ShardwiseError, match=r"line 6: .* asks for `ground_truth`"):
            ask(rows, check=load("def f(solution_str, ground_truth): ...").check)


def test_async_functions_run_together_on_one_loop_and_plain_ones_on_the_main_thread(load, ask):
    source = """
import asyncio, threading
everyone = asyncio.Barrier(4)
async def f(completion): return 0 * await asyncio.wait_for(everyone.wait(), 20)
async def g(completions): return [await f("") + 1] * len(completions)
def h(completion): return threading.current_thread() is threading.main_thread()
"""
    rewards, episodes = load(source, "fgh"), ask(answers="abc")
    assert scores(rewards, episodes).totals == scores(rewards, episodes).totals == [2, 2, 2]


def test_a_failure_does_not_wait_for_other_async_calls(load, ask):
    source = "import asyncio\nasync def f(completion): await asyncio.sleep(10_000 * int(completion))"
    with pytest.raises(ShardwiseError, match=r"ValueError.*`b`"):
        scores(load(source), ask(answers="1b"))


def test_with_tools_each_form_gets_its_part_of_the_episode(load, ask):
    (episode,) = ask()
    source = """
def f(completion): return len(completion)
def g(solution_str, extra_info): return 10 * len(solution_str) + 100 * extra_info["num_turns"]
"""
    assert scores(load(source, "fg"), [replace(episode, text="abc", last_turn="c", turns=2)]).totals == [431]


def test_what_the_code_changes_in_the_process_does_not_reach_training(load, ask, tmp_path):
    source = f"""
import os, torch
def f(completion):
    torch.set_grad_enabled(False), torch.set_default_dtype(torch.bfloat16), torch.set_default_device("meta")
    os.chdir({str(tmp_path)!r})
    return 1
f("")
"""

    def state():
        return torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_default_device(), os.getcwd()

    before, episodes = state(), ask()
    rewards = load(source)
    assert state() == before
    assert scores(rewards, episodes).totals == [1] and state() == before


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_that_another_imports_is_run_once(ask, tmp_path, order):
    name = f"counter{order + 1}"
    (tmp_path / f"{name}.py").write_text("calls = []\ndef f(completion): return calls.append(1) or 0")
    (tmp_path / "reader.py").write_text(f"import {name}\ndef g(completion): return len({name}.calls)")
    rewards, episodes = Rewards([f"{tmp_path}/{name}.py:f", f"{tmp_path}/reader.py:g"][::order]), ask()
    assert scores(rewards, episodes).totals[0] < scores(rewards, episodes).totals[0]


def test_a_spawned_process_finds_the_files_functions(ask, tmp_path):
    (tmp_path / "spawning.py").write_text("""
import concurrent.futures, multiprocessing
def judge(text): return len(text)
def f(completions):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(judge, completions))
""")
    assert scores(Rewards([f"{tmp_path}/spawning.py:f"]), ask()).totals == [4]


def test_one_folders_module_does_not_pass_for_anothers(tmp_path):
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        (folder / "marking.py").write_text("")
        (folder / "math.py").write_text("")
        (folder / "score.py").write_text("from math import pi\nimport marking\ndef f(completion): ...")
    with pytest.raises(ShardwiseError, match=r"b/score.py .* would give .*a/marking.py, not .*b/marking.py"):
        Rewards([f"{tmp_path}/{folder}/score.py:f" for folder in "ab"])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_grader_can_terminate_what_it_forks(load, ask, kind):
    source = f"""
import multiprocessing, time
{kind} f(completion):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
    child.start(), child.terminate(), child.join()
    return child.exitcode
"""
    with StopRequest(on_second=print) as stop:
        assert scores(load(source), ask()).totals == [-signal.SIGTERM]
        signal.raise_signal(signal.SIGTERM)
    assert stop.signal == signal.SIGTERM


@pytest.mark.parametrize("name", ["p.parquet", "p.jsonl", "p.csv"])
def test_columns_with_capitals(load, ask, name):
    rewards = load("def f(completions, **columns): return map(int, columns['Level'])")
    assert scores(rewards, ask([{"prompt": "a", "Level": "3"}], name=name)).totals == [3]
    with pytest.raises(ShardwiseError, match="two columns are named `level`"):
        ask([{"prompt": "a", "Level": "3", "level": "4"}], name=name)
