"""Saving and loading by torch's own means gives whole tensors, also when one rank does it alone."""

import copy
import gc
import io
import os
import resource
import signal
import sys
import threading
import weakref

import psutil
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import shardwise as sw
from shardwise.comm import world
from shardwise.comm.host_memory import bytes_in
from shardwise.engine import ShardedTensor, own_part
from tests.cli.commands import run
from tests.comm.test_shard_server import until
from tests.support.parity import STRATEGIES, Net, assert_same_weights, batch, one_pass, seeded, sgd, twins

OPTIONS = [{"strategy": strategy} for strategy in STRATEGIES] + [{"offload": True}]


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def is_main():
    return dist.get_rank() == 0


class Twins:
    """A plain model and a sharded one, which take the same steps."""

    def __init__(self, optimizer=sgd, **options):
        self.plain, self.model = self.models = twins(**options)
        self.optimizers, self.steps = [optimizer(each.parameters()) for each in self.models], 0

    def step(self):
        for each, optimizer in zip(self.models, self.optimizers, strict=True):
            one_pass(each, 0, self.steps)
            optimizer.step()
            optimizer.zero_grad()
        self.steps += 1

    def assert_saved_alike(self):
        torch.testing.assert_close(saved(self.model.state_dict()), self.plain.state_dict())


def _while_the_others_train_on(options):
    pair = Twins(sw.AdamW, **options)
    for reader in range(dist.get_world_size()):
        pair.step()
        if dist.get_rank() == reader:
            pair.assert_saved_alike()
            expected, found = (saved(each.state_dict()) for each in pair.optimizers)
            torch.testing.assert_close(found["state"], expected["state"])
            assert found["param_groups"] == expected["param_groups"]
    dist.barrier()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_one_rank_saves_the_model_and_the_optimizer(ranks, options):
    ranks.run(3, _while_the_others_train_on, options)


def _partly_offloaded_moments():
    pair = Twins(lambda parameters: sw.AdamW(parameters, offload_state=0.4))
    for _ in range(2):
        pair.step()
        if is_main():
            torch.testing.assert_close(*(saved(each.state_dict())["state"] for each in pair.optimizers))
    dist.barrier()


def test_moments_that_are_partly_on_the_host_are_saved_whole(ranks):
    ranks.run(2, _partly_offloaded_moments)


def _resume(optimizer):
    first, second = Twins(optimizer), Twins(optimizer)
    first.step()
    weights, state = saved([first.model.state_dict(), first.optimizers[1].state_dict()])
    second.model.load_state_dict(weights, assign=True)
    second.optimizers[1].load_state_dict(state)
    moments = [value for each in second.optimizers[1].state.values() for value in each.values() if value.ndim]
    assert moments and all(isinstance(moment, ShardedTensor) for moment in moments)
    if is_main():
        torch.testing.assert_close(saved(second.optimizers[1].state_dict())["state"], state["state"], rtol=0, atol=0)
    second.steps = 1
    first.step(), second.step()
    assert_same_weights(second.model, first.plain)


@pytest.mark.parametrize("optimizer", [sgd, torch.optim.AdamW, sw.AdamW])
def test_whole_state_loads_into_shards(ranks, optimizer):
    ranks.run(2, _resume, optimizer)


def _optimizer_loaded_alone():
    pair = Twins()
    pair.step()
    if is_main():
        pair.optimizers[1].load_state_dict(pair.optimizers[0].state_dict())
    with pytest.raises(sw.ShardwiseError, match="after load_state_dict; rank 1"):
        pair.step()


def test_a_step_is_refused_if_only_some_ranks_have_loaded_state(ranks):
    ranks.run(2, _optimizer_loaded_alone)


def _distributed_checkpoint(folder):
    pair, other = Twins(), Twins()
    pair.step()
    dcp.save(pair.model.state_dict(), checkpoint_id=folder)
    dcp.load(other.model.state_dict(), checkpoint_id=folder)
    assert_same_weights(other.model, pair.plain)


def test_torchs_distributed_checkpoint_takes_a_state_dict(ranks, tmp_path):
    ranks.run(2, _distributed_checkpoint, tmp_path)


def _others_edit_first():
    pair = Twins()
    pair.step()
    if not is_main():
        pair.model.load_state_dict(seeded(Net).state_dict())
    dist.barrier()
    if is_main():
        pair.assert_saved_alike()
        pair.model.load_state_dict(seeded(Net).state_dict())
    assert_same_weights(pair.model, seeded(Net))


def test_a_save_is_of_this_ranks_weights_though_the_others_have_gone_on_to_edit_theirs(ranks):
    ranks.run(2, _others_edit_first)


def _edit_alone(options):
    pair = Twins(**options)
    averages = [[parameter.detach().clone() for parameter in each.parameters()] for each in pair.models]
    for _ in range(2):
        pair.step()
        for each, average in zip(pair.models, averages, strict=True):
            torch._foreach_lerp_(average, [parameter.detach() for parameter in each.parameters()], 0.25)
        if is_main():
            stored = [[parameter.detach().cpu().clone() for parameter in each.parameters()] for each in pair.models]
            for sources in (averages, stored):
                for each, source in zip(pair.models, sources, strict=True):
                    for parameter, value in zip(each.parameters(), source, strict=True):
                        parameter.data.copy_(value.to(parameter.device).data)
                pair.assert_saved_alike()
    assert_same_weights(pair.model, pair.plain)
    if is_main():
        for each in pair.models:
            each.load_state_dict(seeded(Net).state_dict())
            each.state_dict()["head.weight"][1].mul_(3)
        pair.assert_saved_alike()
    with pytest.raises(sw.ShardwiseError, match="Some ranks changed"):
        sw.join(pair.model)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_one_rank_swaps_an_average_in_and_out(ranks, options):
    ranks.run(2, _edit_alone, options)


def _plain_loads():
    pair = Twins()
    pair.step()
    own, backup = Net().state_dict(), saved(pair.model.state_dict())
    own = {name: value + dist.get_rank() for name, value in own.items()}
    for each in pair.models:
        each.load_state_dict(own)
    pair.assert_saved_alike()
    with torch.no_grad():
        torch.testing.assert_close(*(each(batch(0)) for each in pair.models))
    for each in pair.models:
        each.load_state_dict(backup)
    pair.step()
    if is_main():
        backup = saved(pair.model.state_dict())
        pair.model.load_state_dict(own)
        pair.model.load_state_dict(backup)
    pair.step()
    assert_same_weights(pair.model, pair.plain)
    pair.model.load_state_dict(own)
    with pytest.raises(sw.ShardwiseError, match="Some ranks changed"):
        pair.step()


def test_ranks_that_load_different_files_each_have_their_own_until_they_load_the_same(ranks):
    ranks.run(2, _plain_loads)


def _draws_and_broadcasts():
    pair = Twins()
    for each in pair.models:
        torch.manual_seed(dist.get_rank())
        each.head.reset_parameters()
    pair.assert_saved_alike()
    pair.plain.load_state_dict(sw.full_state_dict(pair.model))
    kept = [copy.deepcopy(pair.model.state_dict()) if is_main() else None]
    expected = copy.deepcopy(pair.plain.state_dict())
    pair.step()
    sent = kept.copy()
    dist.broadcast_object_list(sent)
    pair.model.load_state_dict(kept[0] or sent[0]), pair.plain.load_state_dict(expected)
    pair.step()
    pair.assert_saved_alike()
    replicated = sw.shard(Net(), strategy="none")
    replicated.head.reset_parameters()
    with pytest.raises(sw.ShardwiseError, match="Some ranks changed"):
        sw.join(replicated)


def test_training_goes_on_after_draws_by_rank_and_after_equal_weights_from_different_sources(ranks):
    ranks.run(2, _draws_and_broadcasts)


def _different_tensors_of_one_parameter():
    pair = Twins()
    kept = [each.head.weight.detach().clone() for each in pair.models]
    pair.step()
    own = kept if is_main() else [each.head.weight.detach() for each in pair.models]
    for use in (torch.norm, lambda tensor: torch.empty(tensor.shape).copy_(tensor)):
        torch.testing.assert_close(use(own[1]), use(own[0]))
    torch.testing.assert_close(*(each.norm(1 + dist.get_rank()) for each in kept))
    dist.barrier()


def test_ranks_that_use_different_copies_of_a_weight_do_not_mix_them(ranks):
    ranks.run(2, _different_tensors_of_one_parameter)


def _soup():
    pair, history = Twins(), []
    for step in range(40):
        history.append([each.head.weight.detach() + step for each in pair.models])
    pair.step()
    if is_main():
        expected, found = (sum(each) / 40 for each in zip(*history, strict=True))
        torch.testing.assert_close(saved(found), expected)
    dist.barrier()


def test_one_rank_averages_many_kept_copies(ranks):
    ranks.run(2, _soup)


KEEPERS = {
    "clone": lambda model: {name: value.clone() for name, value in model.state_dict().items()},
    "deepcopy": lambda model: copy.deepcopy(model.state_dict()),
    "parameters": lambda model: {name: p.detach().to("cpu", torch.float64) for name, p in model.named_parameters()},
    "arithmetic": lambda model: {name: (p.data * 2).add_(1) for name, p in model.named_parameters()},
}


def _kept(keeper, makers, holders):
    pair, rank, kept = Twins(), dist.get_rank(), None
    pair.step()
    if rank in makers:
        kept = [KEEPERS[keeper](each) for each in pair.models]
    pair.step()
    kept = kept if rank in holders else None
    pair.step(), pair.step()
    if rank == 1:
        torch.testing.assert_close(saved(kept[1]), kept[0])
    dist.barrier()


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize(("makers", "holders"), [((0, 1), (0, 1)), ((0, 1), (1,)), ((1,), (1,))])
def test_a_copy_is_saved_steps_later(ranks, keeper, makers, holders):
    ranks.run(2, _kept, keeper, makers, holders)


def _average_on_one_rank():
    pair = Twins()
    averages = [KEEPERS["clone"](each) for each in pair.models] if is_main() else []
    for _ in range(3):
        pair.step()
        for each, average in zip(pair.models, averages, strict=False):
            for name, value in each.state_dict().items():
                average[name].mul_(0.5).add_(value, alpha=0.5)
    if is_main():
        torch.testing.assert_close(saved(averages[1]), averages[0])
    dist.barrier()


def test_an_average_that_only_one_rank_keeps(ranks):
    ranks.run(2, _average_on_one_rank)


def _updated_by_hand(path):
    plain, model = twins()
    for each in (plain, model):
        one_pass(each, 0, 0)
        for parameter in each.parameters():
            parameter.data.sub_(parameter.grad, alpha=0.1)
    if is_main():
        torch.testing.assert_close(saved(model.state_dict()), plain.state_dict())
        with pytest.raises(sw.ShardwiseError, match="only a slice"):
            torch.save([model.head.weight.grad], path)
        assert not path.exists()
    sw.join(model)
    sw.local(model.head.weight).mul_(2), plain.head.weight.data.mul_(2)
    with pytest.raises(sw.ShardwiseError, match=r"changed through shardwise\.local"):
        saved(model.state_dict())
    sw.join(model)
    torch.testing.assert_close(saved(model.state_dict()), plain.state_dict())
    dist.barrier()


def test_updates_from_gradients_and_through_local(ranks, tmp_path):
    ranks.run(2, _updated_by_hand, tmp_path / "refused")


def _narrow(precision):
    model = sw.shard(seeded(Net).bfloat16(), precision=precision)
    optimizer = sw.AdamW(model.parameters())
    model(batch(0).bfloat16()).sum().backward()
    optimizer.step()
    masters = sw.full_state_dict(model)
    if is_main():
        kept = copy.deepcopy(model.state_dict())
        torch.testing.assert_close(saved(kept), {k: v.bfloat16() for k, v in masters.items()}, rtol=0, atol=0)
        model.load_state_dict(seeded(Net).state_dict())
        model.load_state_dict(kept)
    torch.testing.assert_close(sw.full_state_dict(model), masters, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["auto", sw.Precision(residual=True)], ids=["masters", "residual"])
def test_a_16_bit_model_is_saved_in_its_dtype_and_a_kept_copy_restores_its_masters(ranks, precision):
    ranks.run(2, _narrow, precision)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head, self.norm = nn.Embedding(7, 5), nn.Linear(5, 7, bias=False), nn.BatchNorm1d(5)
        self.head.weight = self.table.weight

    @torch.no_grad()
    def kept(self):
        return [self.head.weight.cpu().detach(), self.head.weight.clone()]

    def viewed(self):
        return self.head.weight.t()

    def transposed(self):
        return {name: value.t().contiguous() for name, value in self.state_dict().items()}


def _files(folder):
    plain, model = twins(Tied, precision=sw.Precision(compute=torch.bfloat16))
    if is_main():
        for name, each in (("plain", plain), ("sharded", model)):
            safetensors.torch.save_model(each, folder / name)
        assert (folder / "sharded").read_bytes() == (folder / "plain").read_bytes()
        assert {path.name for path in folder.iterdir()} == {"plain", "sharded"}
        for loaded in (saved(model.state_dict()), saved(copy.deepcopy(model.state_dict()))):
            assert loaded["head.weight"].data_ptr() == loaded["table.weight"].data_ptr()
        torch.testing.assert_close(saved(model.transposed()), plain.transposed(), rtol=0, atol=0)
        torch.testing.assert_close(saved(model.kept()), plain.kept(), rtol=0, atol=0)
        assert (model.head.weight.detach().cpu().numpy() == plain.head.weight.detach().numpy()).all()
        assert type(copied := copy.deepcopy(model.head.weight)) is nn.Parameter and copied.equal(plain.head.weight)
    assert type(saved(model.viewed())) is torch.Tensor
    column = model.state_dict()["head.weight"][:, 1]
    with pytest.raises(sw.ShardwiseError, match="an edit would be lost"):
        column.zero_()
    model.head.weight.data.zero_()
    with pytest.raises(sw.ShardwiseError, match="from before that last changed"):
        column.sum()
    dist.barrier()


@pytest.mark.parametrize("size", [1, 2])
def test_files_are_those_of_the_plain_model(ranks, tmp_path, size):
    ranks.run(size, _files, tmp_path)


def _within_forward():
    plain, model = twins(precision=sw.Precision(compute=torch.bfloat16))
    found = []
    model.blocks[0].up.register_forward_hook(lambda *_: found.append(saved(model.state_dict())))
    model(batch(0))
    torch.testing.assert_close(found, [plain.state_dict()], rtol=0, atol=0)
    for each in (plain, model):
        torch._foreach_mul_([each.head.weight.data[0], each.head.weight.data[1]], 2)
    torch.testing.assert_close(saved(model.state_dict()), plain.state_dict(), rtol=0, atol=0)
    dist.barrier()


def test_a_save_within_forward_or_after_edits_of_several_rows(ranks):
    ranks.run(2, _within_forward)


def _with_little_memory(folder):
    model = sw.shard(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(40))))
    if is_main():
        saved(model[0].state_dict())  # The threads that this starts need address space too.
        before = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (bytes_in("/proc/self/status", "VmData:") + 100 * 2**20, before[1]))
        try:
            with pytest.raises(sw.ShardwiseError, match=r"0\.17 GB of host memory.*shardwise\.export"):
                torch.save({"model": model.state_dict()}, folder / "refused")
            safetensors.torch.save_file(model.state_dict(), folder / "streamed")
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)
        assert [path.name for path in folder.iterdir()] == ["streamed"]
        assert len(safetensors.torch.load_file(folder / "streamed")) == 80
    dist.barrier()


def test_safetensors_streams_and_torch_save_refuses_what_cannot_fit(ranks, tmp_path):
    ranks.run(2, _with_little_memory, tmp_path)


def _after_the_others_drop_it():
    pair = Twins()
    pair.step()
    memory = weakref.ref(own_part(pair.model.head.weight).untyped_storage())
    if not is_main():
        del pair
        gc.collect()
    dist.barrier()
    if is_main():
        pair.assert_saved_alike()
        torch.testing.assert_close(*(saved(each.state_dict())["state"] for each in pair.optimizers))
        del pair
        gc.collect()
    until(lambda: memory() is None)
    dist.barrier()


def test_shards_outlive_a_model_until_every_rank_has_dropped_it(ranks):
    ranks.run(2, _after_the_others_drop_it)


def _owner_dies(path):
    model = sw.shard(Net())
    pids = world().exchange(os.getpid())
    if not is_main():
        signal.raise_signal(signal.SIGKILL)
    until(lambda: psutil.Process(pids[1]).status() == psutil.STATUS_ZOMBIE)
    for value in (model.state_dict(), model):
        with pytest.raises(sw.ShardwiseError, match="rank 1, which has died"):
            torch.save(value, path)


def test_a_save_that_has_lost_a_rank_leaves_the_earlier_file(ranks, tmp_path):
    (path := tmp_path / "last.pt").write_text("earlier")
    ranks.run(2, _owner_dies, path, dying=[1])
    assert path.read_text() == "earlier"


def _on_a_thread():
    pair, results, threads = Twins(), [], []
    for _ in range(4):
        pair.step()
        if is_main():
            expected, found = (KEEPERS["clone"](each) for each in pair.models)
            threads.append(threading.Thread(target=lambda *pair: results.append(saved(pair)), args=(found, expected)))
            threads[-1].start()
    for thread in threads:
        thread.join()
    assert len(results) == len(threads)
    for found, expected in results:
        torch.testing.assert_close(found, expected)
    dist.barrier()


def test_a_copy_is_saved_on_a_thread_while_training_goes_on(ranks):
    ranks.run(2, _on_a_thread)


SAVES_BY_ANOTHER_NAME = """
import sys, torch, shardwise as sw
from safetensors.torch import save_file as write
model = sw.shard(torch.nn.Linear(2, 3))
write(model.state_dict(), sys.argv[1])
"""


def test_shard_reaches_a_save_function_that_was_imported_before_it(tmp_path):
    """In a fresh interpreter, as the fork server has replaced those already."""
    done = run(sys.executable, "-c", SAVES_BY_ANOTHER_NAME, tmp_path / "saved", preload=None)
    assert done.code == 0, done.stderr
    assert safetensors.torch.load_file(tmp_path / "saved")["weight"].shape == (3, 2)
