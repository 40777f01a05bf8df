"""AdamW and Muon, with the kernels for residual masters, and state in 8 bits or on the host."""

from shardwise.optim.adamw import AdamW
from shardwise.optim.coded_state import CODED
from shardwise.optim.matrices import muon_parameters
from shardwise.optim.muon import Muon
from shardwise.optim.state import MOMENTS, MomentPlacement, Split, segments_of

__all__ = ["CODED", "MOMENTS", "AdamW", "MomentPlacement", "Muon", "Split", "muon_parameters", "segments_of"]
