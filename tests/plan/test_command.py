import json
import re
import sys
from itertools import pairwise

import pytest

from shardwise.cli import main
from shardwise.cli.entry import build_parser
from shardwise.plan.changes import GB, smallest_changes
from shardwise.plan.footprint import Choice
from shardwise.plan.request import USABLE
from tests.cli.commands import run
from tests.plan.support import planner_for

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
LLAMA_70B = LLAMA_405B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "dtype": "bfloat16",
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


def train_flags(out):
    return build_parser().parse_args(["train", "model", "data", "--out", "out", *out.splitlines()[-1].split()])


def changes_in(out):
    """The rows of the table of changes, each as its cells."""
    return [re.split(r"  +", row) for row in out.partition("\nChange ")[2].split("\n\n")[0].splitlines()[1:]]


def test_405b_on_4096_ranks_gets_flags_that_train_takes(plan):
    code, out, _ = plan(LLAMA_405B, "--ranks 4096 --memory 141GB --seq-len 4096")
    assert code == 0
    assert "405,853,388,800 parameters" in out
    assert re.search(r"^full +1\.6 GB ", out, re.MULTILINE)  # 16 bytes a parameter, over 4096 ranks.
    flags = train_flags(out)
    assert (flags.strategy, flags.seq_len, flags.precision) == ("full", 4096, "bf16")
    assert f"with {flags.recompute_units} of 126 blocks recomputed" in out


def test_less_memory_never_gets_a_faster_or_a_larger_plan(tmp_path):
    planner = planner_for(tmp_path, config={"num_hidden_layers": 12}, ranks=4)
    least, most = min(way.peak for way in planner.leanest), planner.way(Choice("none")).peak
    memories = range(2 * most, int(least / USABLE), -least // 2)
    ways = [planner.changed(memory=memory).fastest() for memory in memories]
    assert all(way.peak <= USABLE * memory for way, memory in zip(ways, memories, strict=True))
    assert all(1.05 * later.cost >= earlier.cost for earlier, later in pairwise(ways))
    first, last = ways[0], ways[-1]
    assert (first.choice, first.recomputed, first.footprint.kept) == (Choice("grads"), 0, 0)
    assert last.choice.strategy == "full" and last.footprint.offloaded
    no_room_to_offload = int(planner.way(Choice("full")).per_host / USABLE) + 2
    assert planner.changed(memory=memories[-1], host_memory=no_room_to_offload).fastest() is None


def test_no_more_blocks_are_recomputed_than_memory_requires(tmp_path):
    planner = planner_for(tmp_path, config={"num_hidden_layers": 6}, micro_batch_tokens=8192, strategy="full")
    for count in range(5):
        way = planner.changed(memory=planner.way(Choice("full"), count).peak / USABLE + 1).fastest()
        assert (way.choice, way.recomputed) == (Choice("full"), count)


def test_spare_memory_goes_to_keep_bytes_where_that_saves_traffic(plan):
    options = "--strategy full --memory 80GB --ranks"
    one, several = (plan(SMALL, f"{options} 4 --microbatches {count}")[1] for count in (1, 4))
    # 913 million parameters: their weights in bf16, and with several microbatches their gradients in fp32.
    assert (train_flags(one).keep_bytes, train_flags(several).keep_bytes) == (1826 * 10**6, 5477 * 10**6)
    assert re.search(r"Network +[\d.]+ GB a step, or [\d.]+ GB without --keep-bytes", several)
    assert "--keep-bytes" not in plan(SMALL, f"{options} 1 --microbatches 4")[1]


def test_keep_bytes_takes_only_what_is_left(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 12}
    planner = planner_for(tmp_path, config=sizes, ranks=64, microbatches=2, strategy="full", precision="fp16")
    plain, block = planner.way(Choice("full")), 19 * 10**6
    for spare in (3 * block, 7 * block):
        way = planner.changed(memory=(plain.peak + spare) / USABLE).fastest()
        assert spare - block < way.footprint.kept <= spare and way.peak <= plain.peak + spare
        assert way.footprint.network < plain.footprint.network


def test_a_plan_that_puts_off_reduces_still_fits(tmp_path):
    planner = planner_for(tmp_path, config={"num_hidden_layers": 4}, ranks=4, microbatches=4, strategy="full")
    least, most = (planner.way(Choice("full"), 0, budget).peak for budget in (0, 1 << 50))
    for room in range(int(least), int(most), int(most - least) // 12):
        assert planner.changed(memory=room / USABLE + 1).fastest().peak <= room + 1


@pytest.mark.parametrize(
    ("options", "cause", "expected"),
    [
        (
            "--memory 11GB --host-memory 18GB --tensor 1",
            "Host memory binds",
            [
                "--micro-batch-tokens",
                "--optimizer",
                "--lora-rank",
                "--lora-rank --quantize",
                "--keep",
                "--ranks",
                "--ranks-per-host",
                "--memory",
                "--host-memory",
            ],
        ),
        (
            "--memory 6GB --strategy none --precision fp32 --seq-len 128 --micro-batch-tokens 128",
            "Device memory binds",
            ["--strategy", "--precision", "--lora-rank", "--lora-rank --quantize", "--memory"],
        ),
        (
            "--memory 1GB --host-memory 1GB --seq-len 128 --micro-batch-tokens 128",
            "Both limits bind",
            ["--lora-rank --memory --host-memory", "--memory --host-memory"],
        ),
    ],
    ids=["host", "device", "both"],
)
def test_when_nothing_fits_each_change_does(plan, options, cause, expected):
    code, out, err = plan(SMALL, f"--ranks 2 {options}")
    changes = changes_in(out)
    assert code == 1 and cause in err and f"The smallest change is {changes[0][0]}," in err
    names = [" ".join(row[0].split()[::2]).replace(" --microbatches", "") for row in changes]
    assert names[0] == expected[0] and sorted(names) == sorted(expected)
    for change, flags, peak, _, host in changes:
        code, out, _ = plan(SMALL, f"--ranks 2 {options} {change}")
        assert code == 0 and flags in out and f"Device     {peak}" in out and f"Host       {host}" in out, change


def test_a_smaller_step_than_the_one_offered_does_not_fit(tmp_path):
    config = {key: value for key, value in SMALL.items() if key != "model_type"}
    planner = planner_for(tmp_path, config=config, ranks=2, memory=8 * GB, host_memory=18 * GB, ranks_per_host=2)
    offered = {name: value for change in smallest_changes(planner) for name, value in change.options.items()}
    for name, step in {"ranks": 2, "memory": GB, "host_memory": GB}.items():
        assert planner.changed(**{name: offered[name] - step}).fastest() is None, name


@pytest.mark.slow
def test_frozen_weights_that_fit_the_devices_stay_there(plan):
    code, out, _ = plan(LLAMA_70B, "--ranks 8 --memory 80GB --lora-rank 16 --tensor 4 --replicas 1")
    assert code == 0 and "offload" not in vars(train_flags(out))


@pytest.mark.slow
def test_70b_on_two_small_devices_is_told_to_use_lora(plan):
    code, out, err = plan(LLAMA_70B, "--ranks 2 --memory 24GB")
    assert (
        code == 1 and "Device memory binds" in err and "asks least of a host is --lora-rank 16 --quantize nf4," in err
    )
    (more_memory,) = (row for row in changes_in(out) if row[0].startswith("--memory"))
    assert more_memory[-1].endswith("TB")
    code, out, err = plan(LLAMA_70B, "--ranks 2 --memory 24GB --host-memory 256GB")
    assert code == 1 and "The smallest change is --lora-rank 16," in err
    assert not any("--seq-len" in row[0] or row[0] == "--memory 32GB" for row in changes_in(out))


@pytest.mark.slow
def test_70b_fits_two_small_devices_and_a_small_host_as_nf4(plan):
    code, out, _ = plan(LLAMA_70B, "--ranks 2 --memory 24GB --host-memory 64GB --lora-rank 16 --quantize nf4")
    assert code == 0 and "68,451,041,280 as NF4" in out
    flags = train_flags(out)
    assert (flags.quantize, flags.lora_rank, flags.offload) == ("nf4", 16, True)


def test_the_optimizer_is_passed_on_and_gets_only_options_that_it_takes(plan):
    code, out, _ = plan(SMALL, "--ranks 2 --memory 80GB --optimizer adamw-8bit")
    assert code == 0 and "with 8-bit AdamW" in out and "--offload-state" not in out
    assert train_flags(out).optimizer == "adamw-8bit"


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (SMALL, "", "--ranks"),
        (SMALL, "--ranks 0", "above 0"),
        (SMALL, "--ranks 2 --memory 80", "such as 80GB"),
        (SMALL, "--ranks 2 --memory 0GB", "such as 80GB"),
        (SMALL, "--ranks 2 --ranks-per-host 0", "above 0"),
        (SMALL, "--ranks 3 --replicas 2", "does not divide"),
        (SMALL, "--ranks 2 --quantize nf4", "needs --lora-rank"),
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


def test_a_long_sequence_gets_context_groups(plan):
    options = "--ranks 64 --memory 80GB --seq-len 131072"
    code, out, _ = plan(LLAMA_70B, options)
    flags = train_flags(out)
    assert code == 0 and flags.context > 1 and "offload" not in out.splitlines()[-1]
    assert f"1 x 131,072 tokens, split over {flags.context} ranks" in out
    assert not hasattr(train_flags(plan(SMALL, "--ranks 8 --memory 80GB --seq-len 8192")[1]), "context")


def test_tiles_and_offloaded_inputs_stretch_one_gpu(plan):
    config = SMALL | {"num_hidden_layers": 32, "num_attention_heads": 32, "dtype": "bfloat16"}
    code, out, _ = plan(config, "--ranks 1 --memory 24GB --seq-len 131072 --lora-rank 8")
    assert code == 0 and train_flags(out).tile_tokens and train_flags(out).offload_inputs


def test_context_groups_that_cannot_be_planned_are_refused(plan):
    assert "--context 3 does not divide" in plan(SMALL, "--ranks 8 --context 3")[2]
    assert "blocks that cannot be split" in plan({"model_type": "mamba"}, "--ranks 8 --context 2")[2]


def test_a_large_mixture_gets_expert_groups(plan):
    code, out, _ = plan({"model_type": "deepseek_v3", "num_hidden_layers": 8}, "--ranks 64 --memory 80GB")
    assert code == 0 and 64 % train_flags(out).expert == 0 and "with experts on" in out


def test_blocks_that_are_too_large_to_gather_get_tensor_groups_within_a_host(plan):
    config = LLAMA_405B | {"num_hidden_layers": 8, "vocab_size": 8000}
    options = "--ranks 256 --ranks-per-host 4 --memory 30GB --micro-batch-tokens 1024 --seq-len 1024"
    code, out, _ = plan(config, options)
    assert code == 0 and train_flags(out).tensor in (2, 4)
    assert plan(config, f"{options} --tensor 1")[0] == 1


def test_groups_that_cannot_divide_the_model_are_refused(plan):
    assert "has no experts" in plan(SMALL, "--ranks 8 --expert 2")[2]
    assert "has no plan that divides" in plan({"model_type": "gpt2"}, "--ranks 8 --tensor 2")[2]


def test_many_microbatches_get_a_replica_on_each_host_if_there_is_no_room_to_keep_weights(plan):
    config, options = (
        SMALL | {"num_hidden_layers": 32},
        "--ranks 32 --memory 30GB --seq-len 512 --micro-batch-tokens 512",
    )
    assert train_flags(plan(config, f"{options} --microbatches 16")[1]).replicas == 4
    assert not hasattr(train_flags(plan(config, options)[1]), "replicas")
