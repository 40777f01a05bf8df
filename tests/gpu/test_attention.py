"""FlashAttention's variable-length kernel itself, for which the emulator has only a stand-in."""

import pytest
import torch

from tests.gpu.layouts import NEEDS_GPU
from tests.gpu.operators import Operators

pytest.importorskip("tests.train.support")  # It needs the `train` extra.

from tests.cuda.test_attention import check_a_pack, check_the_kernel

pytestmark = NEEDS_GPU


def attention_kernels():
    has_flash = torch.cuda.get_device_capability() >= (8, 0)
    with Operators() as operators:
        check_a_pack("llama")
        check_a_pack("gpt2", scale_attn_by_inverse_layer_idx=True)
        check_a_pack("qwen3", head_dim=12)
    assert ("torch_attn::_varlen_attn_backward" in operators.names) == has_flash
    assert not any("cudnn" in name for name in operators.names)
    for window in ((-1, 0), (2, 0)) if has_flash else ():
        check_the_kernel(window)


def test_packs_give_the_plain_results_without_cudnn(ranks):
    ranks.run(1, attention_kernels, deadline=240)
