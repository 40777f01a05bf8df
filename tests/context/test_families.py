"""transformers' families, split, against one process."""

import copy
from functools import partial

import pytest
import torch
import transformers

import shardwise as sw
from tests.context.support import FAMILIES, VOCABULARY, batch, check_pass, split, tiny, tokens_seen_by

LAYOUTS = {"2": (2, 2), "3": (3, 3), "2x2": (4, 2)}
QUICK = {"2": FAMILIES, "3": ("llama", "gemma2", "gpt_neox"), "2x2": ("qwen2", "gpt_oss")}


def check_family(family, context):
    plain, model = tiny(family), split(tiny(family), context)
    for kind in ("answer", "padded", "packed"):
        with tokens_seen_by(next(each for name, each in model.named_modules() if name.endswith("1.mlp"))) as seen:
            check_pass(model, plain, partial(batch, kind))
        assert seen in ([23 // context], [23 // context + 1])


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        pytest.param(layout, family, marks=[pytest.mark.slow] * (family not in QUICK[layout]))
        for layout in LAYOUTS
        for family in FAMILIES
    ],
)
def test_a_family_gets_the_gradient_of_one_process(ranks, layout, family):
    size, context = LAYOUTS[layout]
    ranks.run(size, check_family, family, context)


def check_lengths():
    """Some lengths are also the number of rows, of heads, or a width."""
    plain, model = tiny("mistral"), split(tiny("mistral"))
    for length in (2, 3, 4, 5, 6, 24):
        check_pass(model, plain, partial(batch, "plain", length=length, rows=4))


def test_any_length_on_more_ranks_than_key_heads(ranks):
    ranks.run(4, check_lengths)


def check_documents(family):
    model, inputs = split(tiny(family)), batch("packed")
    with torch.no_grad():
        before = model(**inputs).logits.clone()
        inputs["input_ids"][0, 12] -= 1  # The first of a document of 9 that lies on two ranks.
        changed = (model(**inputs).logits.clone() != before).any(-1)
    assert changed[0, 12:21].all()
    assert not changed[0, :12].any() and not changed[0, 21:].any() and not changed[1].any()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_token_of_one_document_leaves_the_others_as_they_were(ranks, family):
    ranks.run(3, check_documents, family)


def labelled(task, seed):
    inputs = batch("padded", seed)
    inputs["input_ids"][inputs["attention_mask"] == 0] = 0
    if task == "QuestionAnswering":
        del inputs["labels"]
        return inputs | {"start_positions": torch.tensor([4, 20]), "end_positions": torch.tensor([13, 21])}
    by_task = {"SequenceClassification": torch.tensor([1, 0]), "TokenClassification": inputs["input_ids"] % 2}
    return inputs | {"labels": by_task.get(task, inputs["labels"])}


def check_head(family, task):
    build = partial(tiny, family, getattr(transformers, f"AutoModelFor{task}"))
    check_pass(split(build().eval()), build().eval(), partial(labelled, task))


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("llama", "SequenceClassification"),
        ("llama", "QuestionAnswering"),
        ("bert", "SequenceClassification"),
        ("bert", "TokenClassification"),
        ("modernbert", "MaskedLM"),
    ],
)
def test_pooled_heads_and_encoders(ranks, family, task):
    ranks.run(3, check_head, family, task)


def gemma_with_vision():
    torch.manual_seed(0)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny("gemma3_text").config.to_dict(),
        vision_config=vision | {"image_size": 8, "patch_size": 2},
        mm_tokens_per_image=4,
        image_token_index=VOCABULARY,
    )
    config.text_config.vocab_size += 1
    model = transformers.Gemma3ForConditionalGeneration(config).train()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


def with_image(seed):
    """Its tokens see each other, and lie on both ranks."""
    inputs = batch("plain", seed)
    inputs["input_ids"][:, 10:14], inputs["labels"][:, 10:14] = VOCABULARY, -100
    pixels = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return inputs | {"pixel_values": pixels, "token_type_ids": (inputs["input_ids"] == VOCABULARY).long()}


def check_vision():
    model = split(gemma_with_vision())
    with tokens_seen_by(model.model.language_model.layers[0].mlp) as seen:
        check_pass(model, gemma_with_vision(), with_image)
    assert seen in ([11], [12])


def test_a_model_with_a_vision_tower(ranks):
    ranks.run(2, check_vision)


def check_shared_keys():
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4, "sliding_window": 5}
    sizes = {"global_head_dim": 8, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4}
    build = partial(tiny, "gemma4_text", num_kv_shared_layers=2, **layers, **sizes)
    model = split(build())
    with tokens_seen_by(model.model.layers[3].mlp) as seen:
        check_pass(model, build(), partial(batch, "packed"), tolerance=2e-4)
    assert max(seen) <= 12


def test_blocks_that_share_keys_and_take_inputs_of_their_own(ranks):
    ranks.run(2, check_shared_keys)


def check_random_mask():
    """The model draws which patches it hides. The ranks have different seeds, and must still hide the same."""
    config = transformers.ViTMAEConfig(image_size=8, patch_size=1, hidden_size=8, decoder_hidden_size=8)
    config.update(
        {f"{part}{name}": 2 for part in ("", "decoder_") for name in ("num_hidden_layers", "num_attention_heads")}
    )
    torch.manual_seed(0)
    plain, pixels = transformers.ViTMAEForPreTraining(config), torch.randn(2, 3, 8, 8)
    model, masks = split(copy.deepcopy(plain)), []
    torch.manual_seed(torch.distributed.get_rank())
    for _ in range(2):
        with torch.random.fork_rng():
            drawn_alone = plain(pixels).mask
        output = model(pixels)
        assert torch.equal(output.mask, drawn_alone) == (torch.distributed.get_rank() == 0)
        torch.testing.assert_close(output.loss, plain(pixels, noise=output.ids_restore.float()).loss)
        masks.append(output.mask.tolist())
    assert masks[0] != masks[1]
    return masks


def test_what_all_ranks_compute_whole_draws_the_same_numbers(ranks):
    first, second = ranks.run(2, check_random_mask)
    assert first == second


def check_inputs_gradient():
    plain, model = tiny("llama"), split(tiny("llama"))
    grads = []
    for each in (plain, model):
        embedded = torch.randn(2, 23, 36, generator=torch.Generator().manual_seed(0)).requires_grad_()
        each(inputs_embeds=embedded, labels=batch("plain")["labels"]).loss.backward()
        output = each(**batch("plain"), output_hidden_states=True)
        grads.append([embedded.grad, *torch.autograd.grad(output.loss, output.hidden_states[0])])
    torch.testing.assert_close(*grads)
    assert sw.data_rank(model) == (0, 1)


def test_an_input_gets_its_whole_gradient_on_every_rank(ranks):
    ranks.run(2, check_inputs_gradient)
