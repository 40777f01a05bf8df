"""Sending the state of per-tensor optimizers, which only each parameter's owner has, from one rank to another."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardwise.comm import HostGroup
from shardwise.comm.abort import raise_if_aborted
from shardwise.comm.regrouping import PeerTensor, send_recv
from shardwise.elastic.state.tracked import TrackedState
from shardwise.engine import PackedState, packing

States = Mapping[Any, PackedState]
"""By a tuple that starts with the numbers of an optimizer and a parameter."""

_WHAT = "for an optimizer's state"


def send_states(
    tracked: TrackedState,
    host_group: HostGroup,
    outgoing: Mapping[int, States],
    senders: Sequence[int],
    *,
    to_host: bool,
) -> dict[int, States]:
    """Send each rank in `outgoing` its states, and return those that `senders` send."""
    descriptions = [(peer, packing.describe(states)) for peer, states in outgoing.items()]
    lengths = [(peer, torch.empty(1, dtype=torch.int64, device="cpu")) for peer in senders]
    send_recv(
        host_group, [(peer, torch.tensor([len(each)], device="cpu")) for peer, each in descriptions], lengths, _WHAT
    )
    raise_if_aborted(_WHAT)  # An aborted transfer leaves garbage, which must not be believed.
    received = [(peer, torch.empty(int(length), dtype=torch.uint8, device="cpu")) for peer, length in lengths]
    send_recv(host_group, descriptions, received, _WHAT)
    raise_if_aborted(_WHAT)
    device = "cpu" if to_host or any(model.on_host for model in tracked.models) else tracked.device
    incoming: dict[int, States] = {peer: packing.allocate(description, device) for peer, description in received}

    # A parameter at a time, as NCCL takes what is on the host through the device. All ranks follow one order.
    batches: dict[Any, tuple[list[PeerTensor], list[PeerTensor]]] = defaultdict(lambda: ([], []))
    for side, by_peer in enumerate((outgoing, incoming)):
        for peer, states in by_peer.items():
            for key, state in states.items():
                batches[key[:2]][side].extend((peer, tensor) for tensor in packing.contents({key: state}))
    for key in sorted(batches):
        send_recv(host_group, *batches[key], _WHAT)
    return incoming
