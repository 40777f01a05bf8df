"""Checkpoints that the real DeepSpeed wrote, against what it said they held and how it went on training."""

import shutil
import subprocess
import sys
import tarfile
import warnings
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from shardwise.cli import main
from tests.checkpoint import deepspeed_runs as runs
from tests.checkpoint.deepspeed_runs import AFTER, BEFORE, CASES, Block, Net, batch
from tests.support.buckets import with_variables

ARCHIVE = Path(__file__).with_name("deepspeed_checkpoints.tar.xz")
RESUMED = [name for name in CASES if name not in ("zero0", "zero2-elastic", "zero3-no-frozen")]


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("deepspeed"), filter="data")
    return folder


@pytest.fixture(scope="module")
def saved(releases):
    """By 3 ranks."""
    return releases / "0.20.4"


def told(path):
    return torch.load(f"{path}.pt", weights_only=True)


def build(name, sharding=None, make=None):
    case = CASES[name]
    model = Net(seed=9)
    for param in model.parameters():  # DeepSpeed casts no buffers.
        param.data = param.data.to(case.dtype)
    if sharding is not None:
        sw.shard(model, units=[Block], **sharding)
    optimizer = (make or runs.OPTIMIZERS[case.optimizer])(runs.groups_of(model))
    if "scheduler" not in case.config:
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, runs.decay)
    for group in optimizer.param_groups:
        group["lr"] = runs.WARMUP["warmup_max_lr"]
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, step - 1) / 10)


def stored(path, name):
    """The weights and moments in a checkpoint, by way of an fp32 model, which rounds nothing."""
    model = Net(seed=9)
    optimizer = runs.OPTIMIZERS[CASES[name].optimizer](runs.groups_of(model))
    sw.load(path, model, optimizer)
    return state_of(model, optimizer)


def state_of(model, optimizer):
    found = dict(model.named_buffers()) | dict(model.named_parameters())
    for name, param in model.named_parameters():
        found |= {f"{name}/{key}": value for key, value in optimizer.state.get(param, {}).items()}
    return {name: value.detach().clone() for name, value in found.items()}


def assert_holds(found, expected, **tolerances):
    found = {name: found[name] for name in expected}
    torch.testing.assert_close(found, expected, check_dtype=False, **(tolerances or {"rtol": 0, "atol": 0}))


def resume(path, name, sharding=None, make=None):
    model, optimizer, scheduler = build(name, sharding, make)
    loaded = sw.load(path, model, optimizer, state={"scheduler": scheduler})
    assert not loaded.missing and not loaded.unexpected
    losses = []
    for step in AFTER:
        (loss := model(batch(step))).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    with sw.gathered(model) if sharding is not None else nullcontext():
        return losses, {name: value.clone() for name, value in model.state_dict().items()}


def assert_same_curve(result, path, name):
    losses, weights = result
    # In 16 bits, the ranks' gradients are rounded at other points. With the moments lost, the loss is off by 1e-2.
    tolerance = 1e-5 if CASES[name].dtype == torch.float32 else 1e-3
    torch.testing.assert_close(losses, told(path)["losses"], rtol=tolerance, atol=0)
    if CASES[name].dtype == torch.float32:
        assert_holds(weights, told(path)["final"], rtol=0, atol=1e-5)


def _resume_all(folder, names, sharding, make=None):
    for name in names:
        assert_same_curve(resume(folder / name, name, sharding, make), folder / name, name)


def _save_again(path, name, out):
    model, optimizer, _ = build(name, {})
    sw.load(path, model, optimizer)
    sw.save(out, model, optimizer)


def command(*arguments):
    return main(["checkpoint", *map(str, arguments)])


@pytest.mark.parametrize("name", RESUMED)
def test_weights_and_moments_arrive_bit_for_bit(saved, name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = stored(saved / name, name)
    assert_holds(found, told(saved / name)["saved"])
    assert {value.item() for key, value in found.items() if key.endswith("/step")} <= {len(BEFORE)}


@pytest.mark.parametrize("name", [name for name in RESUMED if CASES[name].dtype == torch.float32])
def test_one_plain_process_goes_on_along_the_curve(saved, name):
    assert_same_curve(resume(saved / name, name), saved / name, name)


@pytest.mark.parametrize("size", [2, 4])
def test_other_numbers_of_ranks_go_on_along_the_curve(saved, ranks, size):
    names = ["zero1", "zero2-bf16", "zero2-fp16", "zero3-bf16", "zero3-sub-groups", "zero3-cpu-adam"]
    ranks.run(size, _resume_all, saved, names, {})


def _our_adamw(groups):
    return sw.AdamW(groups, lr=0.01)


def test_our_adamw_goes_on_from_theirs(saved, ranks):
    ranks.run(2, _resume_all, saved, ["zero2-fused-adam", "zero3-cpu-adam", "zero3-bf16"], {}, _our_adamw)
    with pytest.warns(UserWarning, match="shardwise.AdamW always decouples it"):
        resume(saved / "zero2-fused-l2", "zero2-fused-l2", make=_our_adamw)


def test_their_adamw_stays_adamw_in_a_plain_adam(saved):
    name = "zero2-fused-adam"
    assert_same_curve(
        resume(saved / name, name, make=lambda groups: torch.optim.Adam(groups, 0.01)), saved / name, name
    )


@pytest.mark.parametrize("name", ["zero2-bf16", "zero3-bf16"])
def test_sharded_16_bit_weights_keep_their_masters(saved, ranks, tmp_path, name):
    ranks.run(2, _save_again, saved / name, name, tmp_path)
    assert_holds(stored(tmp_path, name), told(saved / name)["saved"])


@pytest.mark.filterwarnings("ignore:.*does not say whether its Adam")
@pytest.mark.parametrize("release", ["0.9.5", "0.12.6", "0.16.9"])
def test_older_releases(releases, release):
    paths = sorted(path for path in (releases / release).iterdir() if path.is_dir())
    assert len(paths) >= 6
    for path in paths:
        name = path.name
        assert_holds(stored(path, name), told(path)["saved"])
        if CASES[name].dtype == torch.float32:
            assert_same_curve(resume(path, name), path, name)


def test_client_state_is_extra_and_goes_to_objects(saved):
    class Loader:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    model, optimizer, scheduler = build("zero2-fp16")
    loaded = sw.load(saved / "zero2-fp16", model, state={"lr_scheduler": scheduler, "loader": (loader := Loader())})
    assert (loader.seen.tolist(), scheduler.last_epoch, len(loaded.per_rank)) == ([0, 1, 2], 3, 3)
    assert (loaded.extra["epoch"], loaded.extra["global_steps"], loaded.extra["loss_scaler"]["cur_scale"]) == (2, 3, 16)
    assert loaded.extra["args"] == {"out": "/run", "seed": 1}
    assert not optimizer.state


def test_latest_chooses_the_tag(saved, tmp_path):
    shutil.copytree(saved / "zero3/global_step3", tmp_path / "best")
    shutil.copytree(saved / "zero2-sgd/global_step3", tmp_path / "other")
    with pytest.raises(sw.CheckpointError, match="Choose one of those in it: best, other"):
        sw.load(tmp_path, Net())
    (tmp_path / "latest").write_text("best\n")
    assert_holds(stored(tmp_path, "zero3"), told(saved / "zero3")["saved"])
    assert_holds(stored(tmp_path / "other", "zero2-sgd"), told(saved / "zero2-sgd")["saved"])
    with pytest.raises(sw.CheckpointError, match="is a file in a checkpoint"):
        sw.load(tmp_path / "other/mp_rank_00_model_states.pt", Net())


def test_frozen_weights_that_were_left_out_stay(saved):
    model, optimizer, _ = build("zero3")
    frozen = model.frozen.weight.clone()
    assert sw.load(saved / "zero3-no-frozen", model, optimizer).missing == ["frozen.weight", "frozen.bias"]
    assert torch.equal(model.frozen.weight, frozen)
    expected = told(saved / "zero3-no-frozen")["saved"]
    assert_holds(state_of(model, optimizer), {name: expected[name] for name in expected if "frozen" not in name})


def test_an_elastic_checkpoint_has_state_and_no_options(saved):
    with pytest.warns(UserWarning, match="leaves out the optimizer's options"):
        assert_holds(stored(saved / "zero2-elastic", "zero2"), told(saved / "zero2-elastic")["saved"])


def test_a_model_file_alone_gives_weights_and_no_optimizer(saved, tmp_path):
    shutil.copy(saved / "zero2/global_step3/mp_rank_00_model_states.pt", tmp_path)
    for path, why in ((saved / "zero0", "was saved without ZeRO"), (tmp_path, "has no optim_states.pt files")):
        model, optimizer, _ = build("zero2")
        with pytest.warns(UserWarning, match=why):
            with pytest.raises(sw.CheckpointError, match="it lacks optimizer"):
                sw.load(path, model, optimizer)
            sw.load(path, model)
        assert_holds(model.state_dict(), told(saved / "zero0")["saved"], rtol=0, atol=1e-6)


def test_another_kind_of_optimizer_is_refused(saved):
    with pytest.raises(sw.CheckpointError, match="like Adam, and this is one like SGD"):
        stored(saved / "zero2-fused-adam", "zero2-sgd")


@pytest.mark.parametrize("format", ["native", "dcp"])
@pytest.mark.parametrize("name", ["zero2-round-robin", "zero3-sub-groups"])
def test_the_commands(saved, tmp_path, capsys, name, format):
    assert command("inspect", saved / name, "--tensors") == command("verify", saved / name) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("deepspeed", "3 ranks", "3 groups", "[11, 5] = head.weight", "is readable"))
    assert command("convert", saved / name, tmp_path, "--to", format) == 0
    assert_same_curve(resume(tmp_path, name), saved / name, name)


def _check_trainer(folder, out):
    from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

    model = runs.llama(seed=9)
    groups = [{"params": [param for param in model.parameters() if param.ndim == axes]} for axes in (2, 1)]
    optimizer = torch.optim.AdamW(groups)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, 6)
    loaded = sw.load(folder / "checkpoint-3", model, optimizer, state={"scheduler": scheduler})
    for _ in range(loaded.extra["trainer_state"]["global_step"], 6):
        model(input_ids=batch(0)[None], labels=batch(0)[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    expected = load_file(folder / "checkpoint-6/model.safetensors")
    assert_holds(model.state_dict(), expected, rtol=0, atol=1e-5)
    assert command("convert", folder / "checkpoint-6/global_step6", out, "--to", "hf") == 0
    assert_holds(AutoModelForCausalLM.from_pretrained(out).state_dict(), expected)


def test_the_trainers_folder(saved, tmp_path):
    _check_trainer(saved / "trainer", tmp_path)


def test_a_published_model_with_only_latest_is_still_weights(saved, tmp_path, capsys):
    shutil.copytree(saved / "trainer/checkpoint-3", tmp_path / "model", ignore=shutil.ignore_patterns("global_step*"))
    assert command("inspect", tmp_path / "model") == 0
    assert capsys.readouterr().out.split()[:2] == ["format", "hf"]


def _resume_from(url, expected, name):
    assert_same_curve(resume(url, name, {}), expected, name)


def test_from_a_bucket(saved, ranks, bucket):
    url = bucket.upload(saved / "zero3-bf16", "run")
    ranks.run(2, with_variables, bucket.variables, _resume_from, url, saved / "zero3-bf16", "zero3-bf16")
    with pytest.raises(sw.CheckpointError, match="in the deepspeed format"):
        sw.save(url, Net())
    assert command("verify", bucket.upload(saved / "trainer/checkpoint-3", "trainer") + "/global_step3") == 0


def test_deepspeed_need_not_be_importable(saved):
    code = (
        "import sys; sys.modules['deepspeed'] = None\n"
        "import shardwise, torch; from tests.checkpoint import deepspeed_runs as runs\n"
        "shardwise.load(sys.argv[1], model := runs.Net(9))\n"
        "assert torch.equal(model.head.weight, torch.load(sys.argv[1] + '.pt')['saved']['embed.weight'])"
    )
    subprocess.run([sys.executable, "-c", code, saved / "zero3-fp16"], check=True, cwd=Path(__file__).parents[2])


needs_deepspeed = pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs deepspeed")


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize(("saving", "loading"), [(1, 2), (2, 3), (4, 2)])
def test_with_the_installed_deepspeed(ranks, tmp_path, saving, loading):
    names = [name for name in RESUMED if "optimizer" not in CASES[name].config]  # Its own take minutes to compile.
    runs.run(tmp_path, saving, names)
    for name in names:
        assert_holds(stored(tmp_path / name, name), told(tmp_path / name)["saved"])
    ranks.run(loading, _resume_all, tmp_path, names, {})


@pytest.mark.slow
@needs_deepspeed
def test_with_the_installed_trainer(tmp_path):
    runs.run(tmp_path, 2, ["trainer"])
    _check_trainer(tmp_path / "trainer", tmp_path / "hf")
