from typing import NoReturn

from shardwise.cli import main
from shardwise.launch.console import tidy_warnings


def run() -> NoReturn:
    tidy_warnings()
    # On Python 3.11, `sys.exit(main())` would hide the status from a rank that must decide whether to linger.
    raise SystemExit(main())


if __name__ == "__main__":
    run()
