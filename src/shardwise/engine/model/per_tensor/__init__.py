"""Optimizers that need whole tensors.

Each tensor has an *owner* among the ranks that shard it. `exchange` takes tensors to their owners and results back.
`update` runs a stock optimizer's step in between. `ownership` keeps its state with the owners, and `packing` puts such
state into plain tensors for checkpoints and other ranks.
"""
