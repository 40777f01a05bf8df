"""The command's options, from flags and from a config file."""

from pathlib import Path

import pytest
import yaml

from shardwise import ShardwiseError
from shardwise.cli import main
from tests.train.support import arguments
from tests.train.test_config import INPUTS, parsed  # noqa: F401

SERVER = "--engine http://127.0.0.1:9 --via v"


def test_options_that_repeat_are_lists_in_a_config(parsed):  # noqa: F811
    flags = "m d --out o --reward a.py:f --reward b.py:g --reward-weight 2 --reward-weight -1 --tool t.py:h"
    settings = parsed("", *flags.split(), "--engine=http://127.0.0.1:1", "--engine=http://127.0.0.1:2", command="grpo")
    assert (settings.reward, settings.reward_weights, len(settings.urls)) == (("a.py:f", "b.py:g"), (2, -1), 2)
    config = f"{INPUTS}reward: [a.py:f, b.py:g]\nreward-weight: [2, -1]\ntool: t.py:h\nengine: {settings.urls}"
    assert parsed(config, command="grpo") == settings
    resolved = settings.as_config()
    assert parsed(yaml.safe_dump(resolved), command="grpo").as_config() == resolved
    assert parsed(config, "--reward=c.py:f", "--engine=embedded", command="grpo").reward == ("c.py:f",)


@pytest.mark.parametrize(
    "flag", ["--top-p=0", "--top-p=1.1", "--kl=-1", "--updates=0", "--clip-low=1", "--reward-weight=nan"]
)
def test_values_out_of_range(settings, capsys, flag):
    with pytest.raises(SystemExit):
        main([*arguments(settings, "grpo"), flag])
    assert f"{flag.split('=')[0]}: expected a" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reward-weight 1 --reward-weight 2", "one weight for each function"),
        ("--max-turns 2", "--max-turns needs --tool"),
        ("--clip-high 0.3", "--clip-high needs --updates 2"),
        ("--importance-cap 2", "--importance-cap needs --importance"),
        ("--importance mask --temperature 0.7", "--temperature 0.7"),
        ("--max-staleness 1", "--max-staleness needs --engine URL"),
        ("--engine sglang", "--engine takes embedded, vllm, or"),
        ("--engine http://127.0.0.1:9", "needs --via"),
        ("--engine http://me:hunter2@127.0.0.1:9 --via v", "VLLM_API_KEY"),
        (f"{SERVER} --tp 2", "--tp needs --engine embedded or vllm"),
        (f"{SERVER} --max-staleness 1 --tool t.py:f", "--max-staleness cannot be used with --tool"),
        (f"{SERVER} --max-staleness 1 --updates 2 --eval-fraction 0.3 --eval-every 3", "a multiple of --updates"),
        ("--copies 2 --tp 2 --nproc 2", "--copies cannot be used with --tp"),
        ("--keep-best", "needs held-out data"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(settings, capsys, flags, message):
    assert main([*arguments(settings, "grpo"), "--nproc=1", *flags.split()]) == 1
    said = capsys.readouterr().err
    assert message in said and "hunter2" not in said and not Path(settings.out).exists()


@pytest.mark.parametrize(("key", "ours"), [("num_iterations", "updates"), ("epsilon", "clip-low"), ("beta", "kl")])
def test_a_key_of_trls_leads_to_ours(parsed, key, ours):  # noqa: F811
    with pytest.raises(ShardwiseError, match=f"Did you mean `{ours}`"):
        parsed(f"{key}: 2", command="grpo")
