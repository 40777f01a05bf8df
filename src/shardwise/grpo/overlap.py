"""Having servers generate later batches while the ranks train on this one."""

from shardwise import comm
from shardwise.grpo.episodes import Episode
from shardwise.grpo.sampler import Request, Sampler


class Overlap:
    """The weights are published once for each batch, so one asked for N batches early is at most N versions old.

    Requests are no part of a checkpoint. A resumed run asks again, with the same prompts and seeds.
    """

    def __init__(self, sampler: Sampler, last_batch: int) -> None:
        self._sampler, self._last_batch = sampler, last_batch
        self._requests: dict[int, Request] = {}
        """For this rank's share of each batch, by its number."""
        self._shared_over: comm.HostGroup | None = None

    def batch(self, number: int) -> list[Episode]:
        """Collective. As `Sampler.batch`, but from weights that may be --max-staleness batches old."""
        sampler, host_group = self._sampler, comm.world()
        if host_group is not self._shared_over:  # After a recovery each rank has another share.
            while self._requests:
                self._requests.popitem()[1].cancel()
            self._shared_over = host_group
        with sampler.rollout, host_group.raise_on_all_ranks():
            for each in range(number, min(number + sampler.settings.max_staleness, self._last_batch) + 1):
                if each not in self._requests:
                    self._requests[each] = sampler.submit(sampler.share_of_batch(each))
            return self._requests.pop(number).episodes()
