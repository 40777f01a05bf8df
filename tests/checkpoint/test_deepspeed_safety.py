"""DeepSpeed folders that are damaged, mixed, unsafe or of a layout that is not read, and what reading one costs."""

import argparse
import collections
import os
import pathlib
import re
import shutil

import numpy as np
import pytest
import torch

import shardwise as sw
from shardwise.errors import DamagedError
from tests.checkpoint.deepspeed_runs import Net
from tests.checkpoint.test_deepspeed import (  # noqa: F401
    assert_holds,
    build,
    command,
    releases,
    saved,
    state_of,
    stored,
    told,
)
from tests.checkpoint.training import assert_identical, files_in, flip, local_state

MODEL_FILE = "mp_rank_00_model_states.pt"


def optim(rank):
    return f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def model_file(rank):
    return f"zero_pp_rank_{rank}_{MODEL_FILE}"


@pytest.fixture
def copy(saved, tmp_path):  # noqa: F811
    def copy(name):
        return shutil.copytree(next((saved / name).glob("global_step*")), tmp_path / name.replace("/", "-"))

    return copy


def rewrite(path, change):
    """Edit a file as a program would, so that its CRCs are right. DeepSpeed's own objects become namespaces."""
    names = [name for name in torch.serialization.get_unsafe_globals_in_checkpoint(path) if "deepspeed." in name]
    allowed = [(int if name.endswith("ZeroStageEnum") else argparse.Namespace, name) for name in names]
    allowed += [argparse.Namespace, pathlib.PosixPath, np.dtype, np.dtypes.Float64DType, np.float64(0).__reduce__()[0]]
    with torch.serialization.safe_globals(allowed):
        tree = torch.load(path, weights_only=True)
    change(tree)
    torch.save(tree, path)


def assert_refused(path, message, error=sw.CheckpointError, sharding=None):
    model, optimizer, _ = build("zero2", sharding)
    before = local_state(model, optimizer)
    with pytest.raises(error, match=message):
        sw.load(path, model, optimizer)
    assert_identical(local_state(model, optimizer), before)


@pytest.mark.parametrize(("name", "kind"), [("pipeline", "pipeline"), ("experts", "expert")])
def test_model_parallelism_is_refused(copy, name, kind):
    assert_refused(folder := copy(name), f"saved with {kind} parallelism")
    for path in [*folder.glob("layer_*"), *folder.glob("*mp_rank_01*")]:  # As if they were on another host.
        path.unlink()
    assert_refused(folder, f"saved with {kind} parallelism")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("zero", "is a universal checkpoint"),
        ("offloaded_tensors", "NVMe"),
        (optim(3), f"saved by 3 ranks, and also has {optim(3)}"),
        (f"bf16_{optim(1)}", "it has both"),
        (model_file(0), "it has both"),
    ],
)
def test_a_further_file_is_refused_by_name(copy, name, message):
    (folder := copy("zero2")).joinpath(name).touch()
    assert_refused(folder, message)


def test_one_tensor_parallel_rank_is_not_the_model(copy):
    rewrite(
        (folder := copy("zero2")) / MODEL_FILE, lambda tree: tree["checkpoint_parallel_dimensions"].update(tp_degree=2)
    )
    assert_refused(folder, "saved with tensor parallelism")


@pytest.mark.parametrize("name", [optim(0), optim(2), model_file(0), model_file(1)])
def test_a_missing_or_cut_file(copy, name):
    data = (path := copy("zero3") / name).read_bytes()
    for length in (0, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        assert_refused(path.parent, f"{name} is damaged", DamagedError)
    path.unlink()
    assert_refused(path.parent, "lacks .*states.pt.* If each host saved to its own disk", DamagedError)


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_no_flipped_bit_gives_a_wrong_number(copy, saved, name):  # noqa: F811
    path, expected, refused = copy(name) / optim(1), told(saved / name)["saved"], 0
    for offset in range(0, path.stat().st_size, 97):
        flip(path, offset)
        try:
            assert_holds(stored(path.parent, name), expected)
        except DamagedError as error:
            assert optim(1) in str(error)
            refused += 1
        flip(path, offset)
    assert refused > 30


def _load_damaged(folder):
    assert_refused(folder, f"{optim(2)} is damaged or unsafe to load: its CRC is wrong", DamagedError, {})
    sw.load(folder, build("zero3", {})[0])


def test_damage_to_a_moment_stops_all_ranks_but_not_the_weights(copy, saved, ranks, capsys):  # noqa: F811
    folder, moment = copy("zero3"), told(saved / "zero3")["saved"]["embed.weight/exp_avg"]
    flip(folder / optim(2), (folder / optim(2)).read_bytes().index(moment[-1].numpy().tobytes()))
    ranks.run(2, _load_damaged, folder)
    assert (command("inspect", folder), command("verify", folder)) == (0, 1)
    assert "its CRC is wrong" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [(optim(1), "differ in the count of steps"), (model_file(1), "differ in global_steps"), ("*model*", "has had 6")],
)
def test_an_overwrite_that_was_killed(copy, saved, name, message):  # noqa: F811
    folder = copy("trainer/checkpoint-3")
    for path in (saved / "trainer/checkpoint-6/global_step6").glob(name):
        shutil.copy(path, folder)
    if name == "*model*":  # With no schedule to contradict the optimizer, it may have been restarted.
        with pytest.warns(UserWarning, match=message):
            assert command("verify", folder) == 0
        for path in folder.glob(name):
            rewrite(path, lambda tree: tree.update(lr_scheduler={"_last_lr": [0.0, 0.0]}))
    assert_refused(folder, f"files from different saves: .*{message}", DamagedError)


@pytest.mark.parametrize(
    ("other", "name", "message"),
    [
        ("zero2-fused-l2", optim(1), "differs from its master in"),
        ("zero2-sgd", MODEL_FILE, "differs from its master in"),
        ("zero2-aligned", optim(1), "differ in their padding"),
        ("zero1", optim(2), "differ in the ZeRO stage"),
        ("zero3", optim(0), "different ZeRO stages"),
    ],
)
def test_a_file_of_another_run_at_the_same_step(copy, saved, other, name, message):  # noqa: F811
    shutil.copy(saved / other / "global_step3" / name, folder := copy("zero2"))
    assert_refused(folder, message, DamagedError)


def test_a_file_under_another_ranks_name(copy):
    shutil.copy((folder := copy("zero3")) / optim(1), folder / optim(2))
    assert_refused(folder, "by another rank", DamagedError)


def test_torchs_old_format_is_named(copy):
    torch.save({}, (folder := copy("zero2")) / optim(1), _use_new_zipfile_serialization=False)
    assert_refused(folder, "checkpoint_serialization")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda inner: inner["param_groups"][0].update(bias_correction=False), "bias_correction=False"),
        (lambda inner: inner["param_groups"][0].update(use_muon=True), "Muon"),
        (lambda inner: inner["state"][0].update(absmax=torch.ones(2)), "not one float for each element"),
        (lambda inner: inner["state"].pop(1), "only some parameters"),
    ],
)
def test_state_that_cannot_go_on_is_left_out(copy, change, message):
    for path in (folder := copy("zero2")).glob("*optim*"):
        rewrite(path, lambda tree: change(tree["optimizer_state_dict"]["base_optimizer_state"]))
    with pytest.warns(UserWarning, match=message):
        assert_refused(folder, "it lacks optimizer")
        sw.load(folder, Net())


def test_stage_3_of_the_first_releases_lacks_frozen_weights_and_ties(copy, saved):  # noqa: F811
    for path in (folder := copy("zero3")).glob("*model*"):
        rewrite(path, lambda tree: [tree.pop(key) for key in list(tree) if key.startswith(("frozen_", "shared_"))])
    with pytest.warns(UserWarning, match="has no values for frozen.weight, frozen.bias"):
        assert_refused(folder, "it lacks frozen.weight, frozen.bias")
        sw.load(folder, model := Net(9), trainable_only=True)
    assert torch.equal(model.head.weight, told(saved / "zero3")["saved"]["embed.weight"])


def test_ties_outlast_a_program_that_loads_and_saves_the_files(copy, saved):  # noqa: F811
    """That gives each empty tensor a storage of its own, so only `shared_params` still tells."""
    for path in (folder := copy("zero3")).glob("*model*"):
        rewrite(path, lambda tree: None)
    untied = Net(9)
    untied.head.weight = torch.nn.Parameter(torch.zeros(11, 5))
    with pytest.warns(UserWarning, match="has no values for again.weight, again.bias:"):
        sw.load(folder, untied)
    assert torch.equal(untied.head.weight, told(saved / "zero3")["saved"]["embed.weight"])


class Payload:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_malicious_pickle_runs_nothing(copy, tmp_path):
    folder, mark = copy("zero2"), tmp_path / "ran"
    original = (folder / MODEL_FILE).read_bytes()
    plain = {
        "tally": collections.defaultdict(int, a=1),
        "tags": {"x"},
        "raw": b"\xff",
        "count": collections.Counter("aa"),
    }
    for payload in (Payload(os.mkdir, str(mark)), Payload(exec, f"open({str(mark)!r}, 'w')")):
        rewrite(folder / MODEL_FILE, lambda tree, payload=payload: tree.update(plain, hook=[payload]))
        with pytest.warns(UserWarning, match="'hook' in .* is left out: it needs"):
            extra = sw.load(folder, Net()).extra
        assert "hook" not in extra and {key: extra[key] for key in plain} == plain
        (folder / MODEL_FILE).write_bytes(original)
        rewrite(folder / MODEL_FILE, lambda tree, payload=payload: tree["module"].update(calls=payload))
        assert_refused(folder, "damaged or unsafe to load: it has .* in the place of a tensor")
        (folder / MODEL_FILE).write_bytes(original)
    assert not mark.exists()


def test_latest_cannot_point_outside(copy, tmp_path):
    (tmp_path / "run").mkdir()
    for target in (copy("zero2"), "../zero2"):
        (tmp_path / "run/latest").write_text(str(target))
        assert_refused(tmp_path / "run", "There is no checkpoint in")


def test_nothing_writes_the_format_or_over_it(saved, tmp_path, capsys):  # noqa: F811
    with pytest.raises(sw.CheckpointError, match="does not write them"):
        sw.save(tmp_path / "new", Net(), format="deepspeed")
    assert not (tmp_path / "new").exists()
    root = shutil.copytree(saved / "zero2", tmp_path / "run")
    for folder in (root, root / "global_step3"):
        before = files_in(folder)
        for format in ("native", "dcp", "megatron"):
            with pytest.raises(sw.CheckpointError, match="holds a checkpoint in the deepspeed format"):
                sw.save(folder, Net(), format=format)
        assert command("convert", saved / "zero3", folder, "--to", "native") == 1
        assert "in the deepspeed format" in capsys.readouterr().err
        assert files_in(folder) == before


def test_a_folder_of_checkpoints_leaves_it_alone(saved, tmp_path):  # noqa: F811
    theirs = shutil.copytree(saved / "zero2/global_step3", tmp_path / "step-00000001")
    before, model = files_in(theirs), Net()
    with sw.Checkpoints(tmp_path, keep=1) as checkpoints:
        with pytest.raises(sw.CheckpointError):
            checkpoints.save(1, model)
        for step in (2, 3, 4):
            checkpoints.save(step, model)
    assert files_in(theirs) == before


def _grow(tree, factor):
    """Make the first group's parameters `factor` times as long."""
    if "module" in tree:
        tree["param_shapes"] = [{"weight": torch.Size([3 * factor])}]
        tree.update(module={}, buffer_names=[], shared_params={}, frozen_param_shapes={}, frozen_param_fragments={})
        return
    outer = tree["optimizer_state_dict"]
    inner, moments = outer["optimizer_state_dict"], {key: torch.rand(factor) for key in ("exp_avg", "exp_avg_sq")}
    outer["fp32_flat_groups"] = [torch.rand(factor)]
    inner.update(param_groups=inner["param_groups"][:1], state={0: inner["state"][0] | moments})


def _bytes_read_by_load(folder, numel):
    def so_far():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    model = torch.nn.ParameterDict({"weight": torch.zeros(numel)})
    sw.shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    sw.load(folder, model, optimizer)  # Whatever is imported on first use is read now.
    before = so_far()
    sw.load(folder, model, optimizer)
    return so_far() - before


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="counts bytes with Linux's /proc")
def test_all_ranks_together_read_the_files_twice(copy, ranks):
    """Once for the CRCs and once into place, although most partitions are needed by two ranks."""
    for path in (folder := copy("zero3")).iterdir():
        rewrite(path, lambda tree: _grow(tree, 1 << 18))
    size, read = (
        sum(path.stat().st_size for path in folder.iterdir()),
        ranks.run(4, _bytes_read_by_load, folder, 3 << 18),
    )
    assert 1.9 * size < sum(read) < 2.1 * size
    assert max(read) < 0.65 * size


@pytest.mark.filterwarnings("ignore:.*no values for again")  # `rewrite` parts empty tensors that shared a storage.
@pytest.mark.parametrize("name", ["zero2-bf16", "zero3"])
def test_the_names_that_compiling_and_checkpoint_wrapper_add_are_dropped(copy, saved, name):  # noqa: F811
    def wrapped(name):
        return "_orig_mod." + re.sub(r"^(blocks\.\d|frozen)\.", r"\1._checkpoint_wrapped_module.", name)

    def wrap(tree):
        tree["module"] = {f"_orig_mod.{name}": value for name, value in tree["module"].items()}
        tree["param_shapes"] = [{wrapped(name): shape for name, shape in own.items()} for own in tree["param_shapes"]]
        tree["buffer_names"] = list(map(wrapped, tree["buffer_names"]))
        tree["shared_params"] = {wrapped(alias): wrapped(first) for alias, first in tree["shared_params"].items()}
        for key in ("frozen_param_shapes", "frozen_param_fragments"):
            tree[key] = {wrapped(name): value for name, value in tree[key].items()}

    for path in (folder := copy(name)).glob("*model_states.pt"):
        rewrite(path, wrap)
    assert_holds(stored(folder, name), told(saved / name)["saved"])
