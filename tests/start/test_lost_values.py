"""What was done to a tensor on the meta device is done again, or the model is refused."""

import copy

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.start.support import CAUSAL, TOKENS, config_of, outline, publish, scrambled
from tests.support.parity import Net


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


def narrow(module):
    if isinstance(module, nn.Linear):
        module.weight.data.normal_(std=1e-4)


class Zeroed(Net):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.head.weight)


class Applied(Net):
    def __init__(self):
        super().__init__()
        self.apply(narrow)


class Truncated(Net):
    def __init__(self):
        super().__init__()
        self.draw()

    @torch.no_grad()
    def draw(self):
        nn.init.trunc_normal_(self.head.weight)


class Assigned(Net):
    def __init__(self):
        super().__init__()
        self.head.weight.data = torch.zeros(3, 6)


class Replaced(Net):
    def __init__(self):
        super().__init__()
        self.head.weight = nn.Parameter(torch.zeros(3, 6))


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 6)
        self.head.weight = self.table.weight


class Copied(Net):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.head)


def loaded():
    model = Net()
    model.load_state_dict(Net().state_dict())
    return model


def changed_llama():
    model = CAUSAL.from_config(config_of("llama"))
    nn.init.zeros_(model.lm_head.weight)
    return model


def everything(module):
    for param in module.parameters(recurse=False):
        param.data.fill_(3)


def refuses_own_initialisation():
    for build, cause in {
        Zeroed: "head.weight was written to",
        Applied: "Applied, whose constructor initialises",
        # Only in later versions of torch does trunc_normal_ leave a meta tensor's version as it is.
        Truncated: "(Truncated, whose constructor initialises|head.weight was written to)",
        Assigned: "Assigned, whose constructor initialises",
        Replaced: "head.weight was copied, or put in the place",
        Tied: "tied between Embedding and Linear",
        Copied: "teacher.weight is in a Copied, whose constructor copies",
        loaded: "first.weight was written to",
        changed_llama: "lm_head.weight was written to",
    }.items():
        model = on_meta(build)
        for idle in (None, lambda module: None):
            with pytest.raises(sw.ShardwiseError, match=f"{cause}.*init="):
                sw.shard(model, init=idle)
        assert all((value == 3).all() for value in sw.full_state_dict(sw.shard(model, init=everything)).values())

    def in_part(module):
        if isinstance(module, Zeroed):
            module.head.weight.data[0] = 0

    head = sw.full_state_dict(sw.shard(on_meta(Zeroed), init=in_part))["head.weight"]
    assert not head[0].any() and head[1:].all()


def test_an_initialisation_of_its_own_is_refused_unless_init_does_it(ranks):
    ranks.run(2, refuses_own_initialisation)


class Scaled(nn.Linear):
    def __init__(self, data=None):
        super().__init__(3, 3)
        self.data = copy.deepcopy(data)
        self.scale = nn.Parameter(torch.empty(3))
        self.bias.requires_grad_(False)
        self.reset_parameters()

    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "scale"):
            self.scale.data.fill_(2)


def starts_ordinary_models():
    import accelerate

    def layers():
        return nn.Sequential(Scaled(), nn.LSTM(3, 3), nn.BatchNorm1d(3), nn.Embedding(3, 3, 0), nn.Conv1d(3, 3, 1))

    for model in (on_meta(layers), on_meta(layers).bfloat16(), layers().to("meta")):
        assert (sw.full_state_dict(sw.shard(model))["0.scale"] == 2).all()
    sw.shard(on_meta(lambda: nn.Transformer(4, 2, 2, 2, 4, batch_first=True)))
    with accelerate.init_empty_weights():
        model = CAUSAL.from_config(config_of("llama"))
    sw.shard(model)

    stack = on_meta(lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2))
    first, second = sw.unshard(sw.shard(stack)).layers
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert not torch.equal(first.linear1.weight, first.linear2.weight)

    tied = sw.shard(on_meta(CAUSAL.from_config, config_of("llama", tie_word_embeddings=True)))
    table = sw.full_state_dict(tied)["lm_head.weight"]
    assert not table[0].any() and table[1:].all()  # The padding token's row.


def test_ordinary_models_start_as_if_built_for_real(ranks):
    ranks.run(2, starts_ordinary_models)


def needs_its_attribute():
    model = on_meta(Net)
    model.head.mask = torch.ones(3, device="meta")
    with pytest.raises(sw.ShardwiseError, match=r"head\.mask is on the meta device.*init="):
        sw.shard(model)
    sw.shard(model, init=lambda module: hasattr(module, "mask") and setattr(module, "mask", torch.ones(3)))
    assert model.head.mask.tolist() == [1, 1, 1]


def test_a_plain_attribute_is_set_by_init_or_refused(ranks):
    ranks.run(1, needs_its_attribute)


def opens_adapters(base, tuned):
    import peft

    def lora(**more):
        return peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"], **more)

    def fresh():
        return peft.get_peft_model(outline(base), lora())

    torch.manual_seed(0)
    trained = scrambled(peft.get_peft_model(CAUSAL.from_pretrained(base), lora()))
    trained.save_pretrained(tuned, save_embedding_layers=False)
    trained = peft.PeftModel.from_pretrained(CAUSAL.from_pretrained(base), tuned)
    models = []
    for options in ({}, {"low_cpu_mem_usage": True}):
        models += [peft.PeftModel.from_pretrained(outline(base), tuned, is_trainable=True, **options), fresh(), fresh()]
        models[-2].load_adapter(tuned, "default", is_trainable=True, **options)
        peft.set_peft_model_state_dict(models[-1], peft.load_peft_weights(tuned), **options)
    models.append(outline(base))
    models[-1].load_adapter(str(tuned), is_trainable=True)
    for model in models:
        for options in ({"weights": base}, {"init": everything}):
            with pytest.raises(sw.ShardwiseError, match="The adapter 'default' was loaded"):
                sw.shard(model, **options)

    model = sw.shard(fresh(), weights=base)
    with sw.gathered(model, writeback=True):
        peft.set_peft_model_state_dict(model, peft.load_peft_weights(tuned), "default")
    torch.testing.assert_close(model(TOKENS).logits, trained(TOKENS).logits)

    read = peft.LoraConfig.from_pretrained(tuned)
    read.inference_mode = False
    sw.shard(peft.get_peft_model(outline(base), read), weights=base)
    sw.shard(on_meta(fresh), weights=base)
    whole = sw.full_state_dict(sw.shard(fresh()))
    original, own = (tensor for name, tensor in whole.items() if "lm_head" in name)
    assert torch.equal(original, own)
    with pytest.raises(sw.ShardwiseError, match="adapter that only PEFT can initialise"):
        sw.shard(peft.get_peft_model(outline(base), lora(inference_mode=True)))


def each_opens_adapters(base, folder):
    opens_adapters(base, folder / str(torch.distributed.get_rank()))


def test_a_trained_adapter_is_refused_and_can_be_loaded_after_shard(ranks, tmp_path):
    ranks.run(2, each_opens_adapters, publish(tmp_path / "base"), tmp_path)


class Indirect(nn.Module):
    def __init__(self, init):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.apply(init)


class ByName(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        getattr(self, "_init_" + way)()

    def _init_zero(self):
        torch.zeros(2, 2, out=self.layer.weight.data)


def refuses_what_is_called_indirectly():
    for model in (on_meta(Indirect, lambda module: None), on_meta(ByName, "zero")):
        with pytest.raises(sw.ShardwiseError, match="constructor initialises tensors itself"):
            sw.shard(model)


def test_an_initialiser_that_is_called_indirectly_is_not_lost(ranks):
    ranks.run(1, refuses_what_is_called_indirectly)
