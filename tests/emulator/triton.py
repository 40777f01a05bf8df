"""Triton's kernels on the emulated device, by Triton's own interpreter. That is slow, and rounds an `fma` twice."""

import torch
from triton.runtime.interpreter import InterpretedFunction

from tests.emulator.kernels import kernel, on_host


def _bits(tensor):
    return on_host(tensor).contiguous().view(-1).view(torch.uint8).clone()


class Interpreted:
    """Stands in for a `triton.jit` function. It reads all tensors that it is given, and writes those it changes."""

    def __init__(self, function):
        self._name, self._function = function.fn.__name__, InterpretedFunction(function.fn)
        self.launches = 0

    def __getitem__(self, grid):
        def launch(*args, **constants):
            tensors = [each for each in args if torch.is_tensor(each)]
            before = [_bits(tensor) for tensor in tensors]
            self._function[grid](*(on_host(each) if torch.is_tensor(each) else each for each in args), **constants)
            changed = [
                tensor for tensor, old in zip(tensors, before, strict=True) if not torch.equal(_bits(tensor), old)
            ]
            kernel(self._name, reads=tensors, writes=changed)
            self.launches += 1

        return launch
