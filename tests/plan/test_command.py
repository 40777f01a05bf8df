import json
import re
import sys
from itertools import pairwise

import pytest

from shardwise.cli import main
from shardwise.cli.entry import build_parser
from shardwise.plan.search import USABLE, Limits
from tests.cli.commands import run
from tests.plan.support import planner_for, settings_for

LLAMA_405B = {
    "model_type": "llama",
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
SMALL = LLAMA_405B | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4, "vocab_size": 8000}


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(config, options):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        try:
            code = main(["plan", str(tmp_path), *options.split()])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return plan


def test_405b_on_4096_ranks_gets_flags_that_train_takes(plan):
    code, out, _ = plan(LLAMA_405B, "--ranks 4096 --memory 141GB --seq-len 4096")
    assert code == 0
    assert "405,853,388,800 parameters" in out
    assert re.search(r"^full +1\.6 GB ", out, re.MULTILINE)  # 16 bytes a parameter, over 4096 ranks.
    flags = build_parser().parse_args(["train", "model", "data", "--out", "out", *out.splitlines()[-1].split()])
    assert (flags.strategy, flags.recompute, flags.seq_len, flags.precision) == ("full", True, 4096, "bf16")


def test_less_memory_never_gets_a_faster_or_a_larger_plan(tmp_path):
    planner = planner_for(settings_for(tmp_path, config={"num_hidden_layers": 12}))
    peaks = [way.peak for way in planner.all_ways(4)]
    memories = range(2 * max(peaks), int(min(peaks) / USABLE), -min(peaks) // 2)
    ways = [planner.fastest(4, Limits(memory)) for memory in memories]
    assert all(way.peak <= USABLE * memory for way, memory in zip(ways, memories, strict=True))
    assert all(1.05 * later.cost >= earlier.cost for earlier, later in pairwise(ways))
    assert (ways[0].choice.strategy, ways[0].choice.options(), ways[0].recompute) == ("grads", [], False)
    assert ways[-1].choice.strategy == "full" and ways[-1].footprint.host
    assert planner.fastest(4, Limits(memories[-1], host=1)) is None


def test_when_nothing_fits_each_cure_works(plan):
    options = "--ranks 2 --memory 11GB --host-memory 1MB"
    code, out, err = plan(SMALL, options)
    assert code == 1 and "Nothing fits" in err and "--offload" in out
    cures = err.rstrip(".\n").partition("It would fit with ")[2].split(", or with ")
    assert [cure.split()[0] for cure in cures] == ["--ranks", "--micro-batch-tokens", "--memory"]
    for cure in cures:
        assert plan(SMALL, f"{options} {cure}")[0] == 0, cure


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (SMALL, "", "--ranks"),
        (SMALL, "--ranks 0", "above 0"),
        (SMALL, "--ranks 2 --memory 80", "such as 80GB"),
        (SMALL, "--ranks 2 --memory 0GB", "such as 80GB"),
        (SMALL, "--ranks 3 --replicas 2", "does not divide"),
        (SMALL, "--ranks 2 --seq-len 999999", "positions"),
        ("{", "--ranks 2", "not a valid JSON"),
        ("[]", "--ranks 2", "Cannot build a model"),
        ({"hidden_size": 8}, "--ranks 2", "model_type"),
        ({"model_type": "\x1b[2J"}, "--ranks 2", r"\x1b[2J"),
        ({"model_type": "t5"}, "--ranks 2", "not a causal language model"),
        (SMALL | {"hidden_size": "big"}, "--ranks 2", "hidden_size"),
        (SMALL | {"num_hidden_layers": 10**7}, "--ranks 2", "layers"),
    ],
)
def test_bad_input_gets_one_line(plan, config, options, expected):
    code, out, err = plan(config, options)
    (line,) = err.splitlines()
    assert code in (1, 2) and not out
    assert expected in line and line.isprintable()


def test_a_quantized_model_gets_a_warning(plan):
    code, _, err = plan(SMALL | {"quantization_config": {"quant_method": "fp8"}}, "--ranks 2")
    assert code == 0 and "is quantized" in err


def test_model_is_a_folder_or_a_file(tmp_path, capsys):
    assert main(["plan", str(tmp_path), "--ranks", "1"]) == 1
    assert "has no config.json" in capsys.readouterr().err
    assert main(["plan", str(tmp_path / "small.json"), "--ranks", "1"]) == 1
    assert "no file or folder" in capsys.readouterr().err
    (tmp_path / "small.json").write_text(json.dumps(SMALL))
    assert main(["plan", str(tmp_path / "small.json"), "--ranks", "1", "--precision", "fp32"]) == 0
    assert "--residual" not in capsys.readouterr().out


def test_help_answers_without_torch():
    command = run(sys.executable, "-X", "importtime", "-m", "shardwise", "plan", "--help")
    assert "--memory" in command.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in command.stderr.splitlines()}


def test_a_strategy_is_taken_by_megatrons_name(plan):
    code, out, _ = plan(SMALL, "--ranks 4 --strategy optim_grads")
    assert code == 0
    assert set(re.findall(r"^(full|grads|optimizer|none) ", out, re.MULTILINE)) == {"grads"}
    assert "--strategy grads" in out
