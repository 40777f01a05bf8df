"""AdamW."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, fused unless you choose otherwise. It may span models, or have nothing to train."""

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        groups: Any = params if isinstance(params, Tensor | set) else list(params) or [{"params": []}]
        chosen = any(kwargs.get(name) is not None for name in ("foreach", "fused")) or kwargs.get("differentiable")
        self._chooses_kernel = not chosen
        super().__init__(groups, *args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        is_open = getattr(self, "_chooses_kernel", False) and group["foreach"] is None and group["fused"] is None
        if is_open and all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in group["params"]):
            group["fused"] = True
