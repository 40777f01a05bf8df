"""Become vLLM's server, with the options that let a `Rollout` update it."""

import argparse
import os
import sys

from shardwise.comm.loopback import LOOPBACK, is_loopback
from shardwise.errors import ShardwiseError, require_extra

# `vllm serve` may start several front ends, and an update must pause all requests at once.
_ONE_API_SERVER = "vllm.entrypoints.launchers.api_server.entry"
_OURS = (
    *("--worker-extension-cls", "shardwise.rollout.server.worker.Extension"),
    *("--weight-transfer-config", '{"backend": "shardwise"}'),
    *("--middleware", "shardwise.rollout.server.middleware.AtomicUpdates"),
    "--enable-scale-out",  # It has the route that takes token ids, and says which version drew each token.
)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m shardwise.rollout.server",
        description="Start a vLLM server that a Rollout can update. All other options are vLLM's own.",
        usage="%(prog)s MODEL [--host ADDRESS] [--port PORT] [vLLM's options]",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a name on the Hub, or a folder; it comes first")
    parser.add_argument("--host", default=LOOPBACK, help="where to listen; any but loopback needs VLLM_API_KEY")
    parser.add_argument("--port", default="8000")
    options, others = parser.parse_known_args()
    has_key = os.environ.get("VLLM_API_KEY") or any(each.replace("_", "-").startswith("--api-key") for each in others)
    if not has_key and not is_loopback(options.host):
        parser.error(
            f"On {options.host!r}, anyone who can reach this server could replace its weights. Set VLLM_API_KEY to a "
            "secret, here and for the trainer."
        )
    try:
        require_extra("vllm", "vllm")
    except ShardwiseError as error:
        parser.error(str(error))
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # The update routes exist only with this.
    os.environ.setdefault("VLLM_HOST_IP", LOOPBACK)  # Where its own processes listen for one another.
    named = ["--model", options.model, "--host", options.host, "--port", options.port]
    os.execv(sys.executable, [sys.executable, "-m", _ONE_API_SERVER, *named, *_OURS, *others])


if __name__ == "__main__":
    main()
