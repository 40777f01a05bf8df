"""How much of a GPU vLLM can take at every step.

vLLM settles its size once, when it starts, and takes all of it again each time it wakes. It is asleep while gradients
and activations exist, so it shares the GPU only with what the trainer keeps between steps. Most of that is made during
the first step: Adam's moments, full copies of the weights under some strategies, and the buffers of communicators.
"""

import math

import numpy as np
import torch

from shardwise import comm
from shardwise.engine import local, release_buffers
from shardwise.errors import ShardwiseError
from shardwise.launch.console import say
from shardwise.train.data import Sample
from shardwise.train.optimizers import state_bytes
from shardwise.train.train_state import TrainState

MAKING_ROOM = "--offload-state, --residual, --lora-rank or more ranks make room"

_HEADROOM = 0.05  # Of the GPU: for what the allocator cannot give back, and for kernels that are loaded later.


def engine_share(train_state: TrainState, device: torch.device, wanted: float) -> float:
    """Collective. `wanted`, or as much of each GPU as the trainer leaves on all ranks."""
    _rehearse_step(train_state)
    release_buffers(train_state.model)
    comm.return_memory(device)
    free, total = torch.cuda.mem_get_info(device)
    host_group = comm.world()
    left = min(host_group.exchange((free - _moments_to_come(train_state)) / total - _HEADROOM))
    if wanted <= left:
        return wanted
    share = math.floor(100 * left) / 100
    if share <= 0:
        raise ShardwiseError(f"What training keeps between steps leaves vLLM no room on the GPU. {MAKING_ROOM}.")
    if host_group.rank == 0:
        say(f"vLLM gets {share:g} of each GPU and not {wanted:g}, as training keeps the rest. {MAKING_ROOM}.")
    return share


def _rehearse_step(train_state: TrainState) -> None:
    """A step that makes all that a real one does, and changes no number. A resume loads into the same moments."""
    optimizer, tokens = train_state.optimizer, np.arange(8)
    train_state.gradients(train_state.upload([[Sample(tokens, tokens)]]))()
    train_state.zero_grad(set_to_none=False)
    train_state.set_rate(0.0)
    optimizer.step()
    for state in optimizer.state.values():
        if "step" in state:  # Muon's matrices count none.
            state["step"].zero_()
    train_state.zero_grad()


def _moments_to_come(train_state: TrainState) -> float:
    """In bytes, for the weights that the rehearsal did not reach, such as an expert that no token chose."""
    optimizer, name = train_state.optimizer, train_state.settings.optimizer
    return sum(
        state_bytes(name, param.numel(), by_muon=group.get("muon", False)) * local(param).numel()
        for group in optimizer.param_groups
        for param in group["params"]
        if param not in optimizer.state
    )
