"""Where a parameter lies in a larger tensor, if something other than Shardwise has split that."""

import torch
from torch import nn

from shardwise.layout.boxes import Box


class ParamAdapter:
    """The default, for whole parameters. Put an instance of a subclass in `ADAPTERS` for any other class."""

    def position(self, parameter: nn.Parameter) -> tuple[torch.Size, Box]:
        """The global shape, and the parameter's box in it."""
        return parameter.shape, Box((0,) * parameter.ndim, tuple(parameter.shape))


_DEFAULT = ParamAdapter()
ADAPTERS: dict[type, ParamAdapter] = {}


def position_of(parameter: nn.Parameter) -> tuple[torch.Size, Box]:
    return next((ADAPTERS[base] for base in type(parameter).__mro__ if base in ADAPTERS), _DEFAULT).position(parameter)
