"""Counting tensor memory as operations make and drop it."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Follows all tensor memory that operations first touch within it, the idle buffers of pools included."""

    def __init__(self, old):
        super().__init__()
        self.seen = weakref.WeakSet(tensor.untyped_storage() for tensor in old)
        self.new, self.peak = weakref.WeakSet(), 0

    def now(self):
        return sum(storage.nbytes() for storage in self.new)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta and tensor.untyped_storage() not in self.seen:
                self.new.add(tensor.untyped_storage())
        self.peak = max(self.peak, self.now())
        return result
