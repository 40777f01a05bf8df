"""Choosing attention kernels for work whose shapes keep changing."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.backends import cuda


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """In this context `scaled_dot_product_attention` uses kernels that need no plan.

    On Hopper and later it prefers cuDNN, which builds a plan for each new shape, and another for its backward. That
    pays off only where shapes repeat.

    The switch is the whole process's, so it also holds on autograd's thread. Keep backward in the context: a forward
    that is recomputed must choose the same kernel again. Keep the first call of compiled code in it too, as the kernel
    is chosen when the code is traced.
    """
    before = cuda.cudnn_sdp_enabled()
    # Whoever turned off the math kernel has picked the kernels themselves, and cuDNN may be the only one that applies.
    cuda.enable_cudnn_sdp(before and not cuda.math_sdp_enabled())
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(before)
