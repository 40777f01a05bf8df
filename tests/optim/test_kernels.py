"""Each way of updating a narrow span gives what torch's fused AdamW gives its fp32 master."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.optim import cpu_kernel, spans
from shardwise.optim.update import agrees_with_torch, kernel_for, update
from tests.optim.kernels import CASES, assert_same_bits, run_both, special_values

CPU = torch.device("cpu")
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


@pytest.mark.parametrize("case", CASES)
def test_chunks_are_bit_identical(monkeypatch, case):
    monkeypatch.setattr(spans, "_CPU_CHUNK", 256)
    assert_same_bits(*run_both(spans.update_in_chunks, 1003, *case))


@needs_compiler
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_the_cpu_kernel_is_bit_identical(case, threads):
    assert kernel_for(CPU) is not None
    torch.set_num_threads(threads)
    try:
        assert_same_bits(*run_both(kernel_for(CPU), 40_000, *case))
        assert_same_bits(*run_both(update, 40_013, *case))
    finally:
        torch.set_num_threads(1)


def test_a_cut_anywhere_changes_no_bit():
    for cut in (1, 63, 64, 65, 190, 199, 202):

        def in_two(whole, group, cut=cut):
            update([whole[0].part(0, cut), whole[0].part(cut, 203)], group)

        assert_same_bits(*run_both(in_two, 203, *CASES[0]))


def test_without_a_compiler_the_result_is_the_same(monkeypatch, caplog):
    monkeypatch.setenv("CC", "false")
    kernel_for.cache_clear()
    try:
        assert_same_bits(*run_both(update, 40_013, *CASES[0]))
    finally:
        kernel_for.cache_clear()
    assert caplog.text.count("slower path on cpu") == 1


@needs_compiler
def test_a_kernel_that_rounds_otherwise_is_noticed():
    kernel = cpu_kernel.build()
    assert not agrees_with_torch(lambda some, group: kernel(some, group | {"eps": group["eps"] * (1 + 2**-22)}), CPU)


class _Largest(TorchDispatchMode):
    """The most bytes that any operation has allocated for one result."""

    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func._schema.returns[0].alias_info:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize("function", [update, spans.update_in_chunks])
def test_no_fp32_copy_of_a_slice_is_made(monkeypatch, function):
    monkeypatch.setattr(spans, "_CPU_CHUNK", 1024)
    kernel_for(CPU)
    largest = _Largest()

    def watched(*args):
        with largest:
            function(*args)

    assert_same_bits(*run_both(watched, 100_003, *CASES[2]))
    assert 0 < largest.nbytes <= 2 * 4 * 1024


def interpret():
    """The interpreter rounds a fused multiply-add twice, so only the kernel's own forms can agree to the bit."""
    from shardwise.optim import cuda_kernel

    results = [run_both(cuda_kernel.update, 2500, *case) for case in CASES]
    # The kernel has torch's formulas for CUDA, and the oracle those for the CPU. They differ in what is not finite.
    finite = slice(0, -len(special_values()))
    for (master, *moments), (expected, *their_moments) in results:
        torch.testing.assert_close(master.nan_to_num(9, 9, 9), expected.nan_to_num(9, 9, 9))
        torch.testing.assert_close([each[finite] for each in moments], [each[finite] for each in their_moments])
    for with_residual, with_master in zip(results[2:4], results[4:], strict=True):
        assert_same_bits(with_residual[0], with_master[0])


def compile_for_a_gpu():
    import triton
    from triton.backends.compiler import GPUTarget

    from shardwise.optim.cuda_kernel import BLOCK, adamw_kernel

    types = ["*i16", "*i16", "*bf16", *["*fp32"] * 4, "i32", *["fp32"] * 5, "constexpr", "constexpr"]
    signature = dict(zip(adamw_kernel.arg_names, types, strict=True))
    for absent in ({}, {"residuals": None, "maxima": None}):
        changes = dict.fromkeys(absent, "constexpr") | ({"weights": "*fp32"} if absent else {})
        source = triton.compiler.ASTSource(
            adamw_kernel, signature | changes, {"MAXIMIZE": True, "BLOCK": BLOCK} | absent
        )
        ptx = triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": False}).asm["ptx"]
        assert all(exact in ptx for exact in ("fma.rn.f32", "div.rn.f32", "sqrt.rn.f32"))
        assert not any(inexact in ptx for inexact in (".ftz", ".approx", "div.full"))


@needs_triton
@pytest.mark.parametrize("check", [interpret, compile_for_a_gpu])
def test_the_triton_kernel(check, tmp_path):
    """Triton chooses between its interpreter and its compiler on import, so each needs a process."""
    settings = {"TRITON_INTERPRET": str(int(check is interpret)), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", f"import {__name__} as tests; tests.{check.__name__}()"]
    result = subprocess.run(
        command, env=os.environ | settings, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr[-3000:]
