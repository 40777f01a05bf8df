"""A loss of the user's own on split outputs is exact, or an error."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.trainer_pt_utils import LabelSmoother

import shardwise as sw
from shardwise.comm import ParallelGroup
from tests.context.support import VOCABULARY, batch, check_pass, split, tiny


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return 2 * hidden * weight

    @staticmethod
    def backward(ctx, grad):
        hidden, weight = ctx.saved_tensors
        return 2 * grad * weight, (2 * grad * hidden).sum((0, 1))


def shifted(output, ids, _):
    return F.cross_entropy(
        output.logits[..., :-1, :].reshape(-1, VOCABULARY), ids[:, 1:].flatten(), label_smoothing=0.1
    )


def picked(output, ids, _):
    logprobs = (output.logits[:, :-1] / 0.7).float().log_softmax(-1)
    return -logprobs.gather(-1, ids[:, 1:, None]).squeeze(-1).mean(-1).sigmoid().log().mean()


def edited(output, *_):
    logits = output.logits.clone()
    logits[:, 3] = 0
    return logits.square().mean()


def hooked(output, *_):
    output.logits.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    return output.loss


def smoothed(output, ids, _):
    return LabelSmoother(0.1)(output, ids.masked_fill(ids > 40, -100), shift_labels=True)


def tempered(output, *_):
    logits = output.logits.float() * 1
    logits /= 0.7
    return logits.tanh_().logsumexp(-1).mean()


def scaled_without_gradient(output, *_):
    logits = output.logits + 1
    with torch.no_grad():
        logits /= 2
    return output.loss + logits.square().mean(-1).mean()


# With whether it may gather whole logits.
LOSSES = {
    "shifted": (shifted, False),
    "picked": (picked, False),
    "last token": (lambda output, *_: output.logits[:, -1].square().mean(), False),
    "early tokens": (lambda output, ids, _: F.cross_entropy(output.logits[1, 2:5], ids[0, :3], reduction="sum"), False),
    "z-loss": (lambda output, *_: output.loss + output.logits.logsumexp(-1).square().mean(), False),
    "transposed": (lambda output, ids, _: F.cross_entropy(output.logits.transpose(1, 2), ids), True),
    "masked": (lambda output, ids, _: output.logits[ids > 20].square().mean(), True),
    "neighbours": (lambda output, *_: (output.logits[:, 1:] - output.logits[:, :-1]).square().mean(), True),
    "over tokens": (lambda output, *_: output.logits.softmax(1).cumsum(1).square().sum(), True),
    "label smoothing": (smoothed, False),
    "in place without gradient": (scaled_without_gradient, False),
    "views in turn": (
        lambda output, *_: output.logits[:, 0].sum() + output.logits.mT[0].sum() + output.logits[:, 1].sum(),
        True,
    ),
    "in place": (tempered, False),
    "hooked": (hooked, False),
    "edited copy": (edited, True),
    "hidden states": (lambda output, *_: sum(each.mean(1).square().mean() for each in output.hidden_states), False),
    "own function": (
        lambda output, _, model: Doubled.apply(output.hidden_states[-1], model.model.norm.weight).mean(),
        False,
    ),
    "weight decay": (lambda output, _, model: output.loss + model.lm_head.weight.square().sum(), False),
}


def check_losses():
    plain, model = tiny("phi3"), split(tiny("phi3"))
    sizes, exchange = [], ParallelGroup.exchange

    def noting(group, inbox, *args):
        sizes.extend([inbox.nbytes] * ("attention" not in args[-1]))
        exchange(group, inbox, *args)

    def loss_of(loss, module, inputs):
        return loss(module(**inputs, output_hidden_states=True), inputs["input_ids"], module)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ParallelGroup, "exchange", noting)
        for name, (loss, gathers) in LOSSES.items():
            sizes.clear()
            check_pass(model, plain, partial(batch, "plain"), partial(loss_of, loss))
            assert (max(sizes) >= 2 * 14 * VOCABULARY * 4) == gathers, name


def test_own_losses_are_exact_and_the_usual_ones_stay_split(ranks):
    ranks.run(3, check_losses)


def check_refusals():
    model = split(tiny("phi3"))
    logits = model(**batch("plain")).logits
    assert logits.shape == (2, 23, VOCABULARY) and "of dim 1 here" in repr(logits)
    uses = [
        lambda: logits[:, 1:].div_(2),
        lambda: logits.data.zero_(),
        lambda: torch.distributed.all_reduce(logits),
        lambda: logits.__setitem__(0, 1.0),
        logits.data_ptr,
        logits.retain_grad,
    ]
    for use in (*uses, lambda: torch.autograd.grad(logits.mean(), logits), lambda: F.relu(logits, inplace=True)):
        with pytest.raises(sw.ShardwiseError, match=r"split over a context or tensor group.*\.clone\(\)"):
            use()
    expected = tiny("phi3")(**batch("plain")).logits
    assert logits.argmax(-1).tolist() == expected.argmax(-1).tolist()
    torch.testing.assert_close(torch.from_numpy(logits.detach().cpu().numpy()), expected)


class Dropping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.dropout = tiny("bert", transformers.AutoModel), torch.nn.Dropout(0.5)

    def forward(self, ids):
        output = self.body(ids)  # Its pooler reads a view.
        return self.dropout(output.last_hidden_state).clone() == 0, self.dropout(output.pooler_output).sum()


def check_dropout(same_seeds):
    model = split(Dropping())
    torch.manual_seed(0 if same_seeds else torch.distributed.get_rank())
    (first, pooled), (second, _) = (model(batch("plain", length=63)["input_ids"]) for _ in range(2))
    for one, other in ((first[0, :31], first[0, 32:]), (first, second)):
        assert 0.4 < (one == other).float().mean() < 0.6
    return pooled.item(), torch.rand(()).item()


@pytest.mark.parametrize("same_seeds", [False, True])
def test_dropout_differs_between_parts_and_agrees_on_whole_tensors(ranks, same_seeds):
    first, second = ranks.run(2, check_dropout, same_seeds)
    assert first[0] == second[0] and (first[1] == second[1]) == same_seeds


def check_lost_edits():
    model = split(tiny("phi3"))
    for view in (lambda logits: logits[:, -1], lambda logits: logits[:, 2:].transpose(1, 2)):
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode():
                logits = model(**batch("plain")).logits
                gathered = view(logits)
                logits.sum(-1)
                gathered.mul_(0)
                with pytest.raises(sw.ShardwiseError, match="A view was changed in place"):
                    logits.sum(-1)


def test_an_edit_of_a_gathered_view_is_not_lost_in_silence(ranks):
    ranks.run(2, check_lost_edits)


def test_what_cannot_be_exact_names_the_cure(ranks):
    ranks.run(2, check_refusals)
