"""`enable(accelerator)`, against the same script under real DDP."""

import copy
import os
from collections import OrderedDict
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.local_sgd import LocalSGD
from accelerate.utils import (
    DDPCommunicationHookType,
    DistributedDataParallelKwargs,
    TorchDynamoPlugin,
    set_module_tensor_to_device,
)
from safetensors.torch import save_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw
from shardwise.engine import is_sharded
from tests.hf.accelerated import (
    Net,
    accelerating,
    assert_same_files,
    distil,
    files_in,
    loader,
    loss_of,
    share_held,
    whole,
)
from tests.support.parity import seeded


@pytest.fixture(scope="module")
def ddp(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    return folder, ranks.run(2, distil, folder, None)[0][0]


@pytest.mark.parametrize("options", [{}, {"strategy": "optimizer"}, {"keep_bytes": 2**20, "recompute": True}], ids=str)
def test_a_script_gets_ddps_numbers_and_files(ranks, ddp, tmp_path, options):
    (history, first), (_, second) = ranks.run(2, distil, tmp_path, options)
    assert first + second == pytest.approx(1)
    assert history == pytest.approx(ddp[1], rel=1e-5)
    assert_same_files(tmp_path, ddp[0])
    assert set(files_in(tmp_path)["wrapped.bin"]) == {"module.weight", "module.bias"}


def test_bf16_is_ddps_autocast(ranks, ddp, tmp_path):
    expected = ranks.run(2, distil, tmp_path / "ddp", None, mixed_precision="bf16")[0][0]
    history = ranks.run(2, distil, tmp_path / "ours", {}, mixed_precision="bf16")[0][0]
    assert expected != pytest.approx(ddp[1], rel=1e-4)
    assert history == pytest.approx(expected, rel=1e-5)
    assert_same_files(tmp_path / "ours", tmp_path / "ddp")


def test_ddps_state_resumes_at_another_world_size(ranks, ddp, tmp_path):
    history = ranks.run(3, distil, tmp_path, {}, resume=ddp[0] / "state")[0][0]
    assert history == pytest.approx(ddp[1][6:], rel=1e-5)
    for name in "student", "critic.bin":
        assert_same_files(tmp_path, ddp[0], under=name)


def _use_as_ddp(options):
    with accelerating(options, mixed_precision="bf16") as accelerator:
        plain = Net()
        model, tokens = accelerator.prepare(plain), next(iter(loader(2)))
        assert isinstance(model, DistributedDataParallel) and model.module is plain
        assert accelerator.unwrap_model(model) is plain and accelerator.prepare(model) is model
        with model.no_sync():
            loss = loss_of(model, tokens)
        with accelerator.trigger_sync_in_backward(model):
            accelerator.backward(loss)
        accelerator.clip_grad_value_(model.parameters(), 0.01)
        before = copy.deepcopy(plain)
        torch.optim.SGD(model.parameters(), lr=10).step()
        with torch.no_grad():
            outputs = [before(tokens), model(tokens), accelerator.unwrap_model(model, keep_fp32_wrapper=False)(tokens)]
        accelerator.free_memory()
        assert options is None or share_held(accelerator.prepare(Net())) < 1
        return outputs


def test_a_prepared_model_is_used_as_under_ddp(ranks):
    torch.testing.assert_close(ranks.run(2, _use_as_ddp, {}), ranks.run(2, _use_as_ddp, None))


def _uneven_work(options):
    """Rank 1 has more microbatches than rank 0, and then more forwards. A collective follows each."""
    with accelerating(options) as accelerator:
        model = accelerator.prepare(Net())
        batches = list(loader(12))[accelerator.process_index :: 2][: 1 + 2 * accelerator.process_index]
        for tokens in batches:
            with nullcontext() if tokens is batches[-1] else accelerator.no_sync(model):
                accelerator.backward(loss_of(model, tokens))
        dist.barrier()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        total = sum(loss_of(model.module, tokens) for tokens in batches)  # With gradients, so not alone.
        return accelerator.gather_for_metrics(total.detach())


def test_a_collective_of_the_scripts_may_follow_uneven_work(ranks):
    torch.testing.assert_close(ranks.run(2, _uneven_work, {}), ranks.run(2, _uneven_work, None))


def _share_a_weight(out, options):
    """Weights also go to the accelerator's own calls as they are, and not by way of a `state_dict`."""
    with accelerating(options) as accelerator:
        model, head = Net(), nn.Linear(6, 11)
        head.weight = model.embedding.weight
        optimizer = torch.optim.SGD(nn.ModuleList([model, head]).parameters(), lr=0.1)
        model, head, optimizer, batches = accelerator.prepare(model, head, optimizer, loader(8))
        for tokens in batches:
            accelerator.backward(head(model(tokens)[..., :6]).square().mean())
            optimizer.step()
        accelerator.save_state(out)
        accelerator.wait_for_everyone()
        accelerator.load_state(out)
        accelerator.save(OrderedDict(head.named_parameters()), out / "own.safetensors", safe_serialization=True)
        bias = head.module.bias
        return accelerator.gather({"bias": bias.detach().exp()}), accelerator.reduce(bias.grad, "mean")


def test_models_may_share_a_weight_and_weights_may_be_gathered_and_saved(ranks, tmp_path):
    found = ranks.run(2, _share_a_weight, tmp_path / "ours", {})
    torch.testing.assert_close(found, ranks.run(2, _share_a_weight, tmp_path / "ddp", None))
    assert_same_files(tmp_path / "ours", tmp_path / "ddp")


class Remembering(nn.Linear):
    """Its output depends on this rank's last batch."""

    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("last", torch.zeros(2, 3))

    def forward(self, inputs):
        outputs, self.last = super().forward(inputs) - self.last, inputs
        return outputs


def _keep_own_buffers(options, start="plain"):
    handlers = [DistributedDataParallelKwargs(broadcast_buffers=False)]
    with accelerating(options, kwargs_handlers=handlers) as accelerator:
        model = sw.shard(Remembering(), strategy="grads") if start == "sharded" else Remembering()
        model, batches = accelerator.prepare(model.to("meta") if start == "meta" else model, loader(12))
        assert start != "sharded" or "strategy 'grads'" in sw.describe(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for tokens in batches:
            accelerator.backward(model(tokens.float()).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return whole(model)["weight"], model.module.last


@pytest.mark.parametrize("start", ["plain", "sharded", "meta"])
def test_buffers_stay_each_ranks_own_if_ddp_is_told_so(ranks, tmp_path, start):
    save_file(seeded(Remembering).state_dict(), weights := tmp_path / "model.safetensors")
    ours = ranks.run(2, _keep_own_buffers, {"weights": weights}, start)
    torch.testing.assert_close(ours, ranks.run(2, _keep_own_buffers, None))


def _edit_rows(options):
    """As scripts for textual inversion do. A gather comes between the forward and a loss on the weights."""
    with accelerating(options) as accelerator:
        model, batches = accelerator.prepare(Net(), loader(8))
        weight, optimizer = model.module.embedding.weight, torch.optim.AdamW(model.parameters(), lr=0.1)
        original, is_old = weight.data.clone(), torch.arange(11) < 8
        for tokens in batches:
            accelerator.gather((loss := loss_of(model, tokens)).detach())
            accelerator.backward(loss + weight.square().sum())
            weight.grad.data[is_old, :] = weight.grad.data[is_old, :].fill_(0)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                weight[is_old] = original[is_old]
        return whole(model)


def test_a_script_may_edit_rows_of_an_embedding(ranks):
    torch.testing.assert_close(ranks.run(2, _edit_rows, {}), ranks.run(2, _edit_rows, None))


def _step(accelerator, model, optimizer, scheduler, loss, clears_first):
    if clears_first:
        model.zero_grad()
    accelerator.backward(loss())
    accelerator.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    scheduler.step()
    if not clears_first:
        optimizer.zero_grad()


def _join_uneven(options, clears_first):
    """The oracle pads rank 1's batches with ones that have no gradient, which is what DDP's Join stands for."""
    with accelerating(options) as accelerator:
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        *state, batches = accelerator.prepare(model, optimizer, scheduler, loader(10))
        model, counts = state[0], []
        for _ in range(2):
            with nullcontext() if options is None else accelerator.join_uneven_inputs([model], even_batches=False):
                for index, tokens in enumerate(batches):
                    weight = (index, accelerator.process_index) != (2, 1)
                    _step(accelerator, *state, lambda: loss_of(model, tokens) * weight, clears_first)  # noqa: B023
            counts.append(index + 1)
        assert len(batches) == 3
        return counts, whole(model), scheduler.get_last_lr()


@pytest.mark.parametrize("clears_first", [False, True])
def test_a_rank_that_runs_out_of_batches_still_updates_its_shards(ranks, clears_first):
    first, second = ranks.run(2, _join_uneven, {}, clears_first)
    expected = ranks.run(2, _join_uneven, None, clears_first)[0]
    assert (first[0], second[0]) == ([3, 3], [2, 2])
    torch.testing.assert_close([first[1:], second[1:]], [expected[1:]] * 2)


def _compiled(options, regional):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    plugin = TorchDynamoPlugin(backend="no" if options is None else "eager", use_regional_compilation=regional)
    with accelerating(options, dynamo_plugin=plugin) as accelerator:
        plain = Net()
        model, optimizer, batches = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), 0.1), loader(8))
        for tokens in batches:
            accelerator.backward(loss_of(model, tokens))
            optimizer.step()
            optimizer.zero_grad()
        assert accelerator.unwrap_model(model, keep_torch_compile=False) is plain
        assert options is None or torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return whole(plain)


@pytest.mark.parametrize("regional", [False, True])
def test_prepare_compiles(ranks, regional):
    torch.testing.assert_close(ranks.run(2, _compiled, {}, regional), ranks.run(2, _compiled, None, regional))


def _choose_parts():
    first, second, third = Net(), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), Net()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(second, ["1.bias"])
    with accelerating({"ignore": first.blocks[0].norm.parameters(), "units": nn.LayerNorm}) as accelerator:
        accelerator.prepare(first, second, nn.MSELoss())
        accelerator.prepare_model(third, evaluation_mode=True)
    assert "blocks.1.norm" in sw.describe(first) and share_held(third) == 1
    return [name for model in (first, second) for name, each in model.named_parameters() if not is_sharded(each)]


def test_each_model_takes_its_own_part_of_the_options(ranks):
    assert ranks.run(2, _choose_parts)[0] == ["blocks.0.norm.weight", "blocks.0.norm.bias", "1.bias"]


def _refusals():
    def refused(match, options=None, **arguments):
        with pytest.raises(sw.ShardwiseError, match=match), accelerating(options or {}, **arguments):
            pass

    refused("no option 'stage'", {"stage": 3})
    refused("has 2 ranks and the Accelerator knows of 1", cpu=False)
    refused("must hold them all", {"mesh": dist.new_subgroups(1)[0]})
    refused("comm_hook", kwargs_handlers=[DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.BF16)])
    refused("fullgraph", dynamo_plugin=TorchDynamoPlugin(backend="eager", fullgraph=True))
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"):
        refused("set up for FSDP")
    with accelerating(None) as accelerator, pytest.raises(sw.ShardwiseError, match="already prepared"):
        accelerator.prepare(Net())
        sw.hf.enable(accelerator)
    with accelerating({}) as accelerator:
        model = Net()
        with pytest.raises(sw.ShardwiseError, match="LBFGS couples its tensors"):
            accelerator.prepare(model, torch.optim.LBFGS(model.parameters()))
        with pytest.raises(sw.ShardwiseError, match="join_uneven_inputs"):
            accelerator.prepare(Net()).join()
        with pytest.raises(sw.ShardwiseError, match="LocalSGD needs"), LocalSGD(accelerator, model, 2):
            pass
        with pytest.raises(sw.ShardwiseError, match=r"assign an nn\.Parameter"):
            set_module_tensor_to_device(model, "head.weight", "cpu", torch.zeros(11, 6))


def test_what_cannot_work_is_refused_by_name(ranks):
    ranks.run(2, _refusals)
