"""transformers' families, split, against one process."""

from functools import partial

import pytest

from tests.context.support import FAMILIES, batch, check_pass, split, tiny, tokens_seen_by

LAYOUTS = {"2": (2, 2), "3": (3, 3), "2x2": (4, 2), "4": (4, 4)}


def check_family(family, context):
    plain, model = tiny(family), split(tiny(family), context)
    for kind in ("answer", "padded", "packed"):
        with tokens_seen_by(next(each for name, each in model.named_modules() if name.endswith("1.mlp"))) as seen:
            check_pass(model, plain, partial(batch, kind))
        assert seen in ([23 // context], [23 // context + 1])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", ["2", "3", "2x2"])
def test_a_family_gets_the_gradient_of_one_process(ranks, layout, family):
    size, context = LAYOUTS[layout]
    ranks.run(size, check_family, family, context)
