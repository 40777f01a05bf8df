"""`sw.Muon` is torch's Muon for hidden matrices and AdamW for the rest, in any layout."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import shardwise as sw
from shardwise.optim import muon_parameters
from shardwise.optim.matrices import _symmetric_product
from tests.optim.per_tensor import assert_identical, build, expected, give_gradients, outcome, start, train
from tests.optim.test_per_tensor import resume_and_save, with_every_option
from tests.support.parity import seeded


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 8)
        self.experts = nn.ParameterDict({"up": torch.randn(5, 24, 8), "up_bias": torch.randn(5, 24)})
        self.hidden = nn.Linear(8, 30)
        self.head = nn.Linear(30, 9)


def beside_torch(sharded, options):
    model, plain = sw.shard(seeded(Experts)) if sharded else seeded(Experts), seeded(Experts)
    ours = sw.Muon(model, lr=0.02, **options)
    stack, hidden = plain.experts["up"], plain.hidden.weight
    singles = [nn.Parameter(each) for each in stack.detach()]  # They share its memory.
    rest = [each for each in plain.parameters() if each is not stack and each is not hidden]
    theirs = [
        torch.optim.Muon([hidden, *singles], lr=0.02, **{"adjust_lr_fn": "match_rms_adamw"} | options),
        torch.optim.AdamW(rest, lr=0.02, weight_decay=0.1),
    ]
    for step in range(3):
        give_gradients(model, step, scale=4.0)
        ours.grad_scale = torch.tensor(4.0)
        ours.step()
        give_gradients(plain, step)
        for single, grad in zip(singles, stack.grad, strict=True):
            single.grad = grad
        for each in theirs:
            each.step()
    ours.found_inf = torch.tensor(1.0)
    ours.step()
    weights = sw.full_state_dict(model)
    torch.testing.assert_close(weights, dict(plain.state_dict()))
    assert_identical([weights["experts.up"], weights["hidden.weight"]], [stack, hidden])


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "original", "ns_steps": 3}])
def test_it_is_torchs_muon_on_each_matrix_and_each_expert(ranks, options):
    beside_torch(False, options)
    ranks.run(3, beside_torch, True, options)


@pytest.mark.parametrize("size", [64, 65, 250, 1000])
def test_a_symmetric_product_is_whole_from_its_upper_strips(size):
    """Small whole numbers, so that no order of adding rounds."""
    left = torch.randint(-2, 3, (size, 5), generator=torch.Generator().manual_seed(0)).float()
    assert_identical(gram := _symmetric_product(left, left.T), left @ left.T)
    assert_identical(_symmetric_product(gram, gram, gram, beta=-4, alpha=2), 2 * gram @ gram - 4 * gram)


def test_a_checkpoint_resumes_at_other_sizes(ranks, tmp_path):
    for first, size in ((0, 2), (2, 3), (4, 1)):
        ranks.run(size, resume_and_save, "sw.Muon", tmp_path, first)
    model, _ = start("sw.Muon", sharded=False)
    with pytest.raises(sw.CheckpointError, match="like Muon with AdamW, and this is one like Adam"):
        sw.load(tmp_path / "6", model, sw.AdamW(model.parameters()))


def test_strategies_offload_residuals_and_replicas(ranks):
    ranks.run(4, with_every_option, "sw.Muon")


def through_state_dict():
    model, optimizer = start("sw.Muon")
    plain, plain_optimizer = start("sw.Muon", sharded=False)
    train(plain, plain_optimizer, range(2))
    model.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(plain_optimizer.state_dict())
    train(model, optimizer, [2])
    assert_identical(outcome(model, optimizer), expected("sw.Muon", 3))


def test_a_plain_state_dict_loads(ranks):
    ranks.run(2, through_state_dict)


def failing_on_one_rank():
    model, optimizer = start("sw.Muon")
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr("shardwise.optim.muon.orthogonalize", lambda *_: 1 / 0)
        with pytest.raises(sw.ShardwiseError, match=r"ZeroDivisionError.*\(on rank 1\)"):
            train(model, optimizer, [0])


def test_an_owners_error_is_raised_on_all_ranks(ranks):
    ranks.run(2, failing_on_one_rank)


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("gpt2", {"c_attn", "c_proj", "c_fc"}),
        ("mixtral", {"q_proj", "k_proj", "v_proj", "o_proj", "gate", "gate_up_proj", "down_proj"}),
        ("gpt_oss", {"q_proj", "k_proj", "v_proj", "o_proj", "router", "gate_up_proj", "down_proj"}),
        ("mamba", {"in_proj", "x_proj", "dt_proj", "out_proj"}),
    ],
)
def test_hidden_matrices_are_told_from_embeddings_heads_and_vectors(kind, wanted):
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    chosen = muon_parameters(model)
    names = [name.removesuffix(".weight") for name, each in model.named_parameters() if each in chosen]
    assert {name.rpartition(".")[2] for name in names} == wanted


def test_groups_are_split_and_keep_their_options():
    model = build()
    optimizer = sw.Muon([{"params": model.blocks.named_parameters(), "lr": 0.5}], model=model)
    optimizer.add_param_group({"params": [("head", model.head.weight)], "muon": True})
    found = [(group["muon"], group["lr"], len(group["params"])) for group in optimizer.param_groups]
    assert found == [(True, 0.5, 6), (False, 0.5, 12), (True, 1e-3, 1)]


def test_bad_arguments():
    model = build()
    for arguments, options, message in (
        (model.parameters(), {}, "Muon needs the model"),
        ([{"params": [model.head.bias], "muon": True}], {}, "needs real matrices"),
        (model, {"adjust_lr_fn": "rms"}, "adjust_lr_fn is 'match_rms_adamw' or 'original'"),
        (model, {"momentum": 1.0}, "momentum is at least 0 and below 1"),
    ):
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.Muon(arguments, **options)
