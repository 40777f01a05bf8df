"""The plan's figures against what real ranks hold and send."""

import gc
import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from benchmarks.meters import LiveBytes
from benchmarks.plan import microbatch, peak_bytes, real_model, saved_bytes, without_a_pool
from benchmarks.state import STRATEGIES, state_bytes
from shardwise.comm.communicators import P2PCommunicator
from shardwise.engine import kept_for, models_of, own_part, release_buffers, sharded_params_in
from shardwise.plan.footprint import Choice
from shardwise.plan.search import PROCESS_BYTES
from shardwise.train.optimizers import make_optimizer
from tests.plan.support import planner_for

OPTIONS = [
    {},
    {"offload": True, "residual": True, "grad_dtype": "bf16"},
    {"offload_state": 0.3, "residual": True},
    {"offload_state": 1.0, "grad_dtype": "bf16"},
]


def _shard_options(settings, choice, precision):
    shape = settings.replicas, dist.get_world_size() // settings.replicas
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")) if settings.replicas > 1 else None
    precision = choice.precision(precision)
    options = {"strategy": choice.strategy, "precision": precision, "offload": choice.offload, "mesh": mesh}
    return options | {"quantize": settings.quantize}


def _held(settings, choices, precision):
    real_model(settings)
    gc.freeze()  # What that imported, so that counting need not walk it.
    measure = partial(state_bytes, partial(real_model, settings), torch.device("cpu"))
    return [measure(offload_state=c.offload_state, **_shard_options(settings, c, precision)) for c in choices]


def check_state(ranks, planner, choices):
    by_rank = ranks.run(planner.request.ranks, _held, planner.request.settings, choices, planner.skeleton.precision)
    for choice, held in zip(choices, zip(*by_rank, strict=True), strict=True):
        planned = planner.way(choice).footprint
        fullest = tuple(map(max, zip(*held, strict=True)))
        # Where all state is offloaded, what is left is a few numbers for each tensor, such as the step count.
        assert (planned.device, planned.offloaded) == pytest.approx(fullest, rel=0.02, abs=1024), choice


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_state_is_within_2_percent_for_each_option(ranks, tmp_path, strategy):
    check_state(ranks, planner_for(tmp_path, ranks=3), [Choice(strategy, **options) for options in OPTIONS])


@pytest.mark.parametrize(
    ("size", "family", "config", "options"),
    [
        (1, "llama", {"tie_word_embeddings": True}, {"precision": "fp32"}),
        (2, "mixtral", {"num_local_experts": 4}, {"replicas": 2}),
        (2, "llama", {"dtype": "bfloat16"}, {"lora_rank": 4}),
        (2, "llama", {"dtype": "bfloat16"}, {"lora_rank": 4, "quantize": "nf4"}),
    ],
    ids=["tied fp32", "experts, replicas", "lora", "nf4"],
)
def test_state_is_within_2_percent_for_other_models(ranks, tmp_path, size, family, config, options):
    choices = [Choice("full"), Choice("grads"), Choice("grads", offload=True)]
    check_state(ranks, planner_for(tmp_path, family, config, ranks=size, **options), choices)


def _optimizer_bytes(settings, precision, folder):
    """Its state, the copy of a checkpoint, and what a step borrows."""
    model, tokens = sw.shard(real_model(settings), precision=precision), torch.arange(2)[None]
    optimizer = make_optimizer(model, settings)
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    sw.save(folder, model, optimizer, wait=False).result()
    state = [own_part(value) for each in optimizer.state.values() for value in each.values()]
    held = [*state, *(own_part(each) for p in model.parameters() for each in (p, p.grad))]
    release_buffers(model)
    with LiveBytes(held) as live:
        optimizer.step()
    return sum(each.nbytes for each in held), kept_for(model)["staging"].nbytes, live.peak


@pytest.mark.parametrize("optimizer", ["adamw-8bit", "muon"])
def test_each_optimizers_state_is_within_2_percent(ranks, tmp_path, optimizer):
    planner = planner_for(tmp_path, ranks=2, optimizer=optimizer, precision="fp32")
    by_rank = ranks.run(2, _optimizer_bytes, planner.request.settings, planner.skeleton.precision, tmp_path / "saved")
    (held, copied, _), planned = map(max, zip(*by_rank, strict=True)), planner.way(Choice("full")).footprint
    assert (planned.device, planned.checkpoint) == pytest.approx((held, copied), rel=0.02)


def _muon_in_small_rounds(*arguments):
    with mock.patch("shardwise.engine.model.per_tensor.exchange.SMALLEST_ROUND", 1):
        return _optimizer_bytes(*arguments)[-1]


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_muons_step_borrows_no_more_than_planned(ranks, tmp_path, size):
    planner = planner_for(tmp_path, config={"num_hidden_layers": 12}, ranks=size, optimizer="muon", precision="fp32")
    arguments = planner.request.settings, planner.skeleton.precision, tmp_path / "saved"
    borrowed = max(ranks.run(size, _muon_in_small_rounds, *arguments))
    assert borrowed <= planner.way(Choice("full")).footprint.updating <= 1.15 * borrowed


def _muon_without_a_pool(*arguments):
    with without_a_pool():
        return _muon_in_small_rounds(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 5])
def test_nor_do_muons_uneven_rounds(ranks, tmp_path, size):
    planner = planner_for(tmp_path, config={"num_hidden_layers": 12}, ranks=size, optimizer="muon", precision="fp32")
    arguments = planner.request.settings, planner.skeleton.precision, tmp_path / "saved"
    assert max(ranks.run(size, _muon_without_a_pool, *arguments)) <= planner.way(Choice("full")).footprint.updating


def _gathered_bytes(settings, precision, sizes):
    model = sw.shard(real_model(settings), precision=precision, quantize="nf4", parallel=sw.Parallel(**sizes))
    return sum(unit.nbytes for unit in model.lm_head.weight._spec.param.context.units_in_training)


@pytest.mark.parametrize("sizes", [{"tensor": 2}, {"expert": 2}], ids=str)
def test_quantized_weights_are_gathered_as_planned(ranks, tmp_path, sizes):
    config = {"num_local_experts": 4, "vocab_size": 8}  # The plan is for `train`, which gathers the head whole.
    planner = planner_for(tmp_path, "mixtral", config, ranks=2, lora_rank=4, quantize="nf4", **sizes)
    gathered = ranks.run(2, _gathered_bytes, planner.request.settings, planner.skeleton.precision, sizes)
    assert planner.layouts.gathered_bytes(2) == pytest.approx(max(gathered), rel=0.02)


@pytest.mark.slow
def test_the_peak_with_nf4_is_near_what_a_rank_has(ranks, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 16}
    planner = planner_for(tmp_path, config=sizes, ranks=2, lora_rank=4, quantize="nf4", precision="fp32")
    arguments = planner.request.settings, planner.skeleton.precision, planner.shape
    measured = max(ranks.run(2, peak_bytes, *arguments, microbatches=1, recompute=True))
    assert measured <= planner.way(Choice("full"), 16).peak <= 1.15 * measured


def _copied_for_a_save(settings, choice, precision, folder):
    model = sw.shard(real_model(settings), **_shard_options(settings, choice, precision))
    optimizer, tokens = sw.AdamW(p for p in model.parameters() if p.requires_grad), torch.arange(2)[None]
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    sw.save(folder, model, optimizer, trainable_only=bool(settings.lora_rank), wait=False).result()
    return kept_for(model)["staging"].nbytes


@pytest.mark.parametrize(
    ("choice", "options"),
    [(Choice("full", residual=True), {}), (Choice("none"), {}), (Choice("grads"), {"lora_rank": 16, "replicas": 3})],
    ids=["full", "none", "lora, replicas"],
)
def test_a_host_has_its_ranks_copies_of_a_checkpoint(ranks, tmp_path, choice, options):
    planner = planner_for(tmp_path, ranks=3, **options)
    arguments = planner.request.settings, choice, planner.skeleton.precision, tmp_path / "saved"
    copies, way = ranks.run(3, _copied_for_a_save, *arguments), planner.way(choice)
    assert way.host_per_rank - PROCESS_BYTES == pytest.approx(copies[0], rel=0.02)
    assert way.per_host - 3 * PROCESS_BYTES == pytest.approx(sum(copies), rel=0.02)
    two_on_a_host = planner.changed(ranks_per_host=2).way(choice)
    assert two_on_a_host.per_host - 2 * PROCESS_BYTES == pytest.approx(sum(copies[:2]), rel=0.02)
    assert planner.changed(keep=0).way(choice).per_host == 3 * PROCESS_BYTES


def _sent(settings, choice, precision, microbatches, keep_bytes=0):
    """In a step."""
    model = sw.shard(real_model(settings), keep_bytes=keep_bytes, **_shard_options(settings, choice, precision))
    optimizer, tokens, sent = sw.AdamW(p for p in model.parameters() if p.requires_grad), torch.arange(2)[None], []
    send_recv, all_reduce, all_to_all = (
        P2PCommunicator._send_recv,
        P2PCommunicator.all_reduce,
        P2PCommunicator.all_to_all,
    )

    def counting_send_recv(communicator, sends, *rest):
        sent.append(sum(tensor.nbytes for tensor in sends))
        return send_recv(communicator, sends, *rest)

    def counting_all_reduce(communicator, tensor, *rest, **options):
        sent.append(2 * tensor.nbytes * (communicator.size - 1) / communicator.size)
        return all_reduce(communicator, tensor, *rest, **options)

    def counting_all_to_all(communicator, inbox, whole, what):
        sent.append(whole.nbytes * (communicator.size - 1) / communicator.size)
        return all_to_all(communicator, inbox, whole, what)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(P2PCommunicator, "all_to_all", counting_all_to_all)
        patch.setattr(P2PCommunicator, "_send_recv", counting_send_recv)
        patch.setattr(P2PCommunicator, "all_reduce", counting_all_reduce)
        for _ in range(3):
            sent.clear()
            for _ in range(microbatches):
                model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    sw.free(model)
    return sum(sent)


@pytest.mark.parametrize(
    ("size", "replicas", "reduce_dtype"),
    [(3, 1, "fp32"), pytest.param(4, 2, "fp32", marks=pytest.mark.slow), (4, 2, "bf16")],
)
def test_traffic_is_what_a_rank_sends(ranks, tmp_path, size, replicas, reduce_dtype):
    config = {"vocab_size": 11003}  # The head is a unit.
    planner = planner_for(
        tmp_path, config=config, ranks=size, replicas=replicas, reduce_dtype=reduce_dtype, microbatches=2
    )
    for choice in map(Choice, STRATEGIES):
        sent = ranks.run(size, _sent, planner.request.settings, choice, planner.skeleton.precision, 2)
        assert planner.way(choice).footprint.network == pytest.approx(max(sent), rel=0.02), choice


def _sent_from_hosts_of(ranks_per_host, *arguments):
    hosts = [rank // ranks_per_host for rank in range(dist.get_world_size())]
    with mock.patch("shardwise.comm.mesh.hosts_of", return_value=hosts):
        return _sent(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "ranks_per_host"), [(6, 3), (8, 5)], ids=["two levels", "a ring"])
def test_traffic_follows_the_hosts(ranks, tmp_path, size, ranks_per_host):
    planner, choice = planner_for(tmp_path, ranks=size, ranks_per_host=ranks_per_host), Choice("grads")
    sent = ranks.run(
        size, _sent_from_hosts_of, ranks_per_host, planner.request.settings, choice, planner.skeleton.precision, 1
    )
    planned = planner.way(choice).footprint.network
    assert planned == pytest.approx(max(sent), rel=0.02)
    assert planned > 1.05 * planner.changed(ranks_per_host=size).way(choice).footprint.network


@pytest.mark.parametrize(
    ("strategy", "options", "budgets"),
    [("full", {}, (0.6, 1, 2.2, 3)), ("grads", {}, (1.2,)), ("full", {"lora_rank": 32}, (0.7, 3))],
    ids=["full", "grads", "lora"],
)
def test_traffic_with_keep_bytes_is_what_a_rank_sends(ranks, tmp_path, strategy, options, budgets):
    """The budgets are multiples of the gathered weights. The ranks get only the part that the plan says is used."""
    planner = planner_for(tmp_path, config={"vocab_size": 11003}, ranks=2, microbatches=3, **options)
    choice, weights = Choice(strategy), planner.layouts.gathered_bytes(2)
    before = planner.way(choice).footprint
    for budget in budgets:
        planned = planner.way(choice, keep_bytes=int(budget * weights)).footprint
        sent = ranks.run(2, _sent, planner.request.settings, choice, planner.skeleton.precision, 3, planned.kept)
        assert planned.network == pytest.approx(max(sent), rel=0.02), budget
        assert before.kept < planned.kept <= budget * weights and planned.network < before.network
        before = planned


def _kept(settings, precision, keep_bytes):
    """The gathered weights and gradient buckets that are there between two microbatches of the second step."""
    model = sw.shard(real_model(settings), precision=precision, keep_bytes=keep_bytes)
    optimizer, tokens = sw.AdamW(model.parameters()), torch.arange(2)[None]
    for turn in range(5):
        model(input_ids=tokens, labels=tokens).loss.backward()
        if turn == 2:
            optimizer.step()
    (sharded,) = models_of(sharded_params_in(model.parameters()))
    weights = [buffer for unit in sharded.units if unit.gathered for buffer in unit.gathered.buffers.values()]
    held = sum(each.nbytes for each in (*weights, *(each[0] for each in sharded.coordinator.reducer.buckets.values())))
    sw.free(model)
    return held


def test_the_used_part_of_keep_bytes_is_what_a_rank_holds(ranks, tmp_path):
    planner = planner_for(tmp_path, config={"vocab_size": 11003}, ranks=2, microbatches=3)
    for share in (0.5, 2.2):
        budget = int(share * planner.layouts.gathered_bytes(2))
        held = ranks.run(2, _kept, planner.request.settings, planner.skeleton.precision, budget)
        assert held == [planner.way(Choice("full"), keep_bytes=budget).footprint.kept] * 2


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("llama", {"lora_rank": 4}), ("mixtral", {}), ("gemma2", {})], ids=str
)
def test_activations_are_what_autograd_saves(ranks, tmp_path, family, options):
    planner = planner_for(tmp_path, family, **options)
    assert planner.activations.traced
    for recompute, planned in zip((False, 1, 2, True), planner.activations.saved, strict=True):
        (saved,) = ranks.run(
            1, saved_bytes, planner.request.settings, planner.skeleton.precision, planner.shape, recompute
        )
        assert planned == pytest.approx(saved, rel=0.02), recompute


def test_short_sequences_stand_for_mambas_long_ones(ranks, tmp_path):
    planner = planner_for(tmp_path, "mamba", {"num_hidden_layers": 2}, seq_len=64, precision="fp32")
    (saved,) = ranks.run(1, saved_bytes, planner.request.settings, planner.skeleton.precision, planner.shape, False)
    assert planner.activations.traced and saved <= planner.activations.saved[0] <= 1.05 * saved


@pytest.mark.parametrize(("context", "tile_tokens"), [(2, 0), (4, 0), (1, 16), (2, 16)])
def test_so_are_those_of_a_split_sequence_and_of_tiles(ranks, tmp_path, context, tile_tokens):
    planner = planner_for(
        tmp_path, ranks=context, context=context, tile_tokens=tile_tokens, seq_len=256, precision="fp32"
    )
    arguments = planner.request.settings, planner.skeleton.precision, planner.shape, False
    saved = ranks.run(context, saved_bytes, *arguments, parallel=sw.Parallel(context=context), tile_tokens=tile_tokens)
    embeddings = 256 * 96 * 4 * (context > 1)  # The model holds them, and not autograd.
    assert planner.activations.saved[0] - embeddings == pytest.approx(max(saved), rel=0.04)


@pytest.mark.parametrize(
    ("family", "sizes"), [("llama", {"tensor": 2}), ("llama", {"tensor": 2, "context": 2}), ("mixtral", {"expert": 2})]
)
def test_so_are_those_of_divided_layers(ranks, tmp_path, family, sizes):
    size = math.prod(sizes.values())
    planner = planner_for(tmp_path, family, ranks=size, seq_len=256, **sizes)
    arguments = planner.request.settings, planner.skeleton.precision, planner.shape, False
    saved = ranks.run(size, saved_bytes, *arguments, parallel=sw.Parallel(**sizes))
    embeddings = 256 * 96 * 2 * ("tensor" in sizes)
    assert planner.activations.saved[0] - embeddings == pytest.approx(sum(saved) / size, rel=0.04)


def _peak_of_a_step(settings, precision, shape, recompute):
    model = real_model(settings)
    loss, samples = microbatch(model, shape)
    sw.shard(model, precision=precision, recompute=recompute)
    with loss.running(), LiveBytes(map(sw.local, model.parameters())) as live:
        loss(samples)[0].backward()
    return live.peak


def test_each_recomputed_block_lowers_the_peak_as_planned(ranks, tmp_path):
    config = {"vocab_size": 11003, "num_hidden_layers": 4}  # The embedding is a unit, and is not counted.
    planner = planner_for(tmp_path, config=config, precision="fp32", micro_batch_tokens=2048, lora_rank=2)
    arguments = planner.request.settings, planner.skeleton.precision, planner.shape
    measured = [ranks.run(1, _peak_of_a_step, *arguments, count)[0] for count in (0, 1, 2)]
    assert np.diff(planner.activations.peaks[:3]) == pytest.approx(np.diff(measured), rel=0.02)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"precision": "fp32"}), ("llama", {"lora_rank": 4}), ("gemma2", {"precision": "bf16"})],
    ids=str,
)
def test_the_peak_has_a_chunk_of_logits_and_not_all(tmp_path, family, options):
    config = {"vocab_size": 8000, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    planner = planner_for(tmp_path, family, config, micro_batch_tokens=512, **options)
    model = real_model(planner.request.settings).to(planner.skeleton.precision.compute)
    loss, samples = microbatch(model, planner.shape)
    with loss.running(), LiveBytes(model.parameters()) as live:
        loss(samples)
    planned = planner.activations.peaks[0]
    assert planned == pytest.approx(live.peak, rel=0.05)
    assert planned < 512 * 8000 * 4


def test_a_model_that_needs_values_gets_a_rough_estimate(ranks, tmp_path):
    planner = planner_for(tmp_path, "jetmoe", {"kv_channels": 24}, precision="fp32")
    (saved,) = ranks.run(1, saved_bytes, planner.request.settings, planner.skeleton.precision, planner.shape, False)
    assert not planner.activations.traced
    assert planner.activations.saved[0] == pytest.approx(saved, rel=0.25)
