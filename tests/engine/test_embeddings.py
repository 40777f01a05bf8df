"""An embedding's gradient travels as rows where it can, and is the same either way."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.support.parity import Block, check_every_strategy, check_training, twins

WORDS = 50


class Speller(nn.Module):
    def __init__(self, tied=True, look_up=nn.Embedding.__call__, **options):
        super().__init__()
        self.table, self.block, self.head = nn.Embedding(WORDS, 6, **options), Block(), nn.Linear(6, WORDS)
        self.look_up = look_up
        if tied:
            self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.block(self.look_up(self.table, ids))).square().mean()


def words(*seed):
    """Some come twice, and one is the padding."""
    ids = torch.randint(8, (3, 4), generator=torch.Generator().manual_seed(hash(seed) % 2**31))
    return ids.index_fill_(1, torch.tensor([0]), 2).T


def one_pass(model, rank, step):
    model(words(rank, step)).backward()


def uneven_passes(model, rank, step):
    for index in range(2 * rank):
        loss = model(words(step, index).int())
        loss.backward(retain_graph=True)
        loss.backward()


def table_alone(model, rank, step):
    model.table(words(rank, step)).square().sum().backward()


def other_inputs(model, rank, step):
    model(words(rank, step)).backward(inputs=[model.head.bias])


def hooked(model, rank, step):
    handle = model.table.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    one_pass(model, rank, step)
    handle.remove()


def twice(table, ids):
    return table(ids) * table(ids.flip(0) + 1)


def _cases():
    for tied in (True, False):
        check_every_strategy(partial(Speller, tied, padding_idx=2), one_pass)
    for work in (uneven_passes, table_alone, other_inputs, hooked):
        check_training(Speller, work)
    for look_up in (twice, partial(checkpoint, use_reentrant=False)):
        check_training(partial(Speller, look_up=look_up), one_pass)
    check_training(partial(Speller, scale_grad_by_freq=True), one_pass)
    check_training(Speller, one_pass, recompute=True, units=[nn.Embedding, Block])


def test_gradients_match_one_process(ranks):
    ranks.run(2, _cases)


def _in_16_bits():
    for tied, look_up in ((True, nn.Embedding.__call__), (False, nn.Embedding.__call__), (False, twice)):
        plain, model = twins(lambda tied=tied, look_up=look_up: Speller(tied, look_up).bfloat16())
        for each in (plain, model):
            one_pass(each, 0, 0)
        assert torch.equal(sw.local(model.table.weight.grad).view(WORDS, -1), plain.table.weight.grad.float())


def test_16_bit_gradients_round_as_autograds_do(ranks):
    ranks.run(1, _in_16_bits)


def _seen_in_forward():
    seen = []

    def look_up(table, ids):
        table.weight.register_hook(seen.append)
        return table(ids)

    for model in twins(partial(Speller, look_up=look_up)):
        one_pass(model, 0, 0)
    torch.testing.assert_close(seen[1], seen[0])


def test_a_hook_on_the_whole_weight_sees_the_rows(ranks):
    ranks.run(1, _seen_in_forward)


def _retried():
    faults = [KeyError]

    def fail_once(*_):
        if faults:
            raise faults.pop()

    def look_up(table, ids):
        found = table(ids)
        found.grad_fn.register_hook(fail_once)
        return found

    plain, model = twins(partial(Speller, look_up=look_up))
    loss = model(words(0))
    with pytest.raises(KeyError):
        loss.backward(retain_graph=True)
    model.zero_grad()
    loss.backward()
    plain(words(0)).backward()
    torch.testing.assert_close(sw.local(model.table.weight.grad).view(WORDS, -1), plain.table.weight.grad)


def test_rows_of_a_failed_backward_are_not_counted(ranks):
    ranks.run(1, _retried)


def _tables_made():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if not func.is_view and not func._schema.is_mutable and getattr(result, "shape", None) == (WORDS, 6):
                made[-1] += 1
            return result

    made = []
    for model in twins(Speller):
        made.append(0)
        loss = model(words(0))
        with Counting():
            loss.backward()
    assert made == [3, 1]


def test_a_tied_table_has_one_whole_gradient_in_place_of_three(ranks):
    ranks.run(1, _tables_made)
