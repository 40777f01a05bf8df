"""Saying which rank is stuck or slow, and answering `shardwise status`. See docs/diagnosis.md.

The engine tells the `recorder` what the loop does. One thread in each process, the `watcher`, notices when that stops.
The lowest rank that still answers then takes a `survey`, which is a `Report` from every rank, and `stuck` and `slow`
judge it. `process` examines a rank that cannot answer, from outside. Importing this package does not import torch.
"""
