"""Values that come from no file: from an initialiser, or from rank 0."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import shardwise as sw
from tests.start.support import CAUSAL, TOKENS, assert_same, config_of, outline, publish
from tests.support.parity import Net, seeded


def redraw_everything(module):
    if isinstance(module, Net):  # As models do that initialise all their blocks from the top.
        for block in module.blocks:
            nn.init.normal_(block.up.weight, std=5)


def initialised(strategy):
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        net, llama = Net(), CAUSAL.from_config(config_of("llama", initializer_range=0.5))
    sw.shard(net, init=redraw_everything, strategy=strategy)
    sw.shard(llama, strategy=strategy)
    expected = CAUSAL.from_config(config_of("llama")).model.rotary_emb.inv_freq
    assert torch.equal(llama.model.rotary_emb.inv_freq, expected)
    return sw.full_state_dict(net) | sw.full_state_dict(llama)


def test_no_weights_gives_one_model_at_any_world_size(ranks):
    (alone,) = ranks.run(1, initialised, "full")
    for other in (*ranks.run(3, initialised, "full"), *ranks.run(2, initialised, "none")):
        torch.testing.assert_close(other, alone, rtol=0, atol=0)
    assert 4 < alone["blocks.0.up.weight"].std() < 6
    assert not torch.equal(alone["blocks.0.up.weight"], alone["blocks.1.up.weight"])
    assert 0 < alone["blocks.0.down.weight"].abs().max() <= 13**-0.5
    assert 0.4 < alone["model.layers.1.mlp.up_proj.weight"].std() < 0.6
    assert (alone["blocks.2.norm.weight"] == 1).all() and (alone["model.norm.weight"] == 1).all()


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.register_buffer("frequencies", torch.arange(4.0), persistent=False)
        self.register_buffer("positions", torch.arange(4), persistent=False)
        self.register_buffer("mask", torch.ones(4, dtype=torch.bool), persistent=False)


def sets_buffers(module, stop):
    if isinstance(module, Rotary):
        module.frequencies[: stop["frequencies"]] = 1
        module.positions[: stop["positions"]] = -1
        module.mask[: stop["mask"]] = True


def never_leaves_a_buffer_unset():
    with torch.device("meta"):
        model = Rotary()
    with pytest.raises(sw.ShardwiseError, match="frequencies is on the meta device, and no file holds it"):
        sw.shard(model)
    everything = {"frequencies": 4, "positions": 4, "mask": 4}
    for name in everything:
        with pytest.raises(sw.ShardwiseError, match=f"{name} is on the meta device.*set all of it"):
            sw.shard(model, init=lambda module, name=name: sets_buffers(module, everything | {name: 3}))
    sw.shard(model, init=lambda module: sets_buffers(module, everything))
    assert [buffer.tolist() for buffer in model.buffers()] == [[1] * 4, [-1] * 4, [True] * 4]


def test_a_buffer_of_an_unknown_module_is_set_by_init_or_refused(ranks):
    ranks.run(2, never_leaves_a_buffer_unset)


def adds_a_head(folder):
    classifier = transformers.AutoModelForSequenceClassification
    plain = classifier.from_pretrained(folder)
    nn.init.constant_(plain.score.weight, 3)

    def init(module):
        for param in module.parameters():
            nn.init.constant_(param, 3)

    model = outline(folder, classifier)
    for attempt in (None, lambda module: None):
        with pytest.raises(sw.ShardwiseError, match=r"lack 1 of the model's tensors, such as score\.weight"):
            sw.shard(model, weights=folder, init=attempt)
    assert_same(sw.shard(model, weights=folder, init=init), plain)

    model = outline(folder, classifier)
    model.score = nn.Linear(16, 2, bias=False)
    nn.init.constant_(model.score.weight, 3 + dist.get_rank())
    assert_same(sw.shard(model, weights=folder), plain)


def test_what_the_files_lack_is_an_error_unless_init_or_the_user_sets_it(ranks, tmp_path):
    ranks.run(2, adds_a_head, publish(tmp_path))


def starts_from_rank_0(folder):
    plain = CAUSAL.from_pretrained(folder)
    model = CAUSAL.from_pretrained(folder) if dist.get_rank() == 0 else outline(folder)
    with pytest.raises(sw.ShardwiseError, match="Leave broadcast=True"):
        sw.shard(model, broadcast=False)
    assert_same(sw.shard(model), plain)
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)
    net = seeded(Net).to("meta" if dist.get_rank() else "cpu")
    assert_same(sw.shard(net, strategy="grads", offload=True), seeded(Net))


def test_real_weights_on_rank_0_and_meta_elsewhere(ranks, tmp_path):
    ranks.run(3, starts_from_rank_0, publish(tmp_path, tie_word_embeddings=True))
