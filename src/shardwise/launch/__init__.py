"""Starting ranks, watching them and reporting their failures. Importing this package does not import torch."""

MOST_RESPAWNS = 100
"""For `--respawn`. A rank that dies as it starts must not be started for ever."""
