"""Master weights kept by hand: the oracle for a model that computes in 16 bits."""

import torch
from torch import nn


class Masters:
    """Copies of a plain model's parameters, in at least fp32, in which gradients add up and which optimizers update."""

    def __init__(self, model):
        self.model = model
        self.named = {
            name: nn.Parameter(param.detach().to(torch.promote_types(param.dtype, torch.float32), copy=True))
            for name, param in model.named_parameters()
        }

    def parameters(self):
        return list(self.named.values())

    def take_gradients(self, ranks):
        """After each backward: add its share of the mean over `ranks`."""
        for master, param in zip(self.parameters(), self.model.parameters(), strict=True):
            if param.grad is not None:
                share, param.grad = param.grad.to(master.dtype) / ranks, None
                master.grad = share if master.grad is None else master.grad + share

    @torch.no_grad()
    def publish(self):
        """After each update: round the masters into the model."""
        for master, param in zip(self.parameters(), self.model.parameters(), strict=True):
            param.copy_(master)
