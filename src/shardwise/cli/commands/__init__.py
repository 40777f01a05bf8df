"""One module per command.

Each has `add_parser(subparsers)`, which sets `handler`, a function from the arguments to an exit code. Only the handler
may import torch, so that `--help` answers at once.
"""
