"""What keeps a partition from making two jobs.

Each side of a partition may have a store, and decide there that the other side is gone. So on several hosts a decision
counts only once it is recorded in the checkpoints' folder, where just the first record of each generation stays. The
records are never deleted, as a host that has been frozen may wake after the job has ended.
"""

import time

from shardwise.checkpoint.storage import file_timeout, read_once, wait_until, write_once
from shardwise.comm import HostGroup
from shardwise.elastic.membership.decision import Decision
from shardwise.errors import ShardwiseError
from shardwise.object_store import AnyPath


class Fence:
    def __init__(self, folder: AnyPath, token: str) -> None:
        self._folder, self._prefix = folder, f".shardwise-quorum-{token}"

    def record(self, generation: int, decision: Decision) -> Decision:
        """The decision that ends `generation`: this one, unless another was first."""
        try:
            return Decision.decode(write_once(self._path(generation), decision.encode()))
        except OSError as error:
            raise ShardwiseError(
                f"These ranks cannot write to {self._folder} ({error}), so they cannot know whether others have gone "
                "on without them. If none has, start the job again: it resumes from its last checkpoint."
            ) from error

    def recorded(self, generation: int) -> Decision | None:
        data = read_once(self._path(generation))
        return None if data is None else Decision.decode(data)

    def mark(self) -> None:
        """Leave something by which other hosts can tell that they have the same folder."""
        if read_once(self._path("start")) is None:
            write_once(self._path("start"), self._prefix.encode())

    def finds_mark(self) -> bool:
        return wait_until(lambda: bool(read_once(self._path("start"))), time.monotonic() + file_timeout())

    def require_shared(self, host_group: HostGroup, looks: bool) -> None:
        """Collective. Hosts that each had a folder of their own would each be first."""
        with host_group.raise_on_all_ranks():
            if host_group.rank == 0:
                self.mark()
        with host_group.raise_on_all_ranks():
            if looks and not self.finds_mark():
                raise ShardwiseError(
                    f"This host's {self._folder} is not rank 0's. Keep the checkpoints on a file system that all hosts "
                    "share, or in a bucket."
                )

    def _path(self, name: object) -> AnyPath:
        return self._folder / f"{self._prefix}-{name}"
