"""What a stock vLLM server loads in order to follow a trainer. `python -m shardwise.rollout.server` starts one.

An update has two steps, on vLLM's own routes. `/init_weight_transfer_engine` has the workers fetch and check a version
while they go on serving. `/update_weights` swaps it in, and `middleware` puts all that a swap needs around that one
request, so there is no state between two requests in which a trainer's death could leave the server.
"""

SWAP_HEADER = "x-shardwise-swap"
"""On replies to `/weight_info`: "waiting" while a swap waits for running requests to end, and otherwise "none"."""
