"""What one rank says of itself, or another says for it. It travels as JSON."""

from dataclasses import dataclass, field

STOPPED = "is stopped, as by SIGSTOP or a debugger"
HOLDS_GIL = "holds the GIL"
IN_KERNEL = "is blocked in the kernel, as by a disk or a driver"
ENDED = "has ended"
SILENT = "does not answer: it is stopped or holds the GIL, or its host is lost"
EXITED = "exited"
"""The phase of a rank that lingers after the end of its program."""


@dataclass
class Report:
    rank: int
    host: str
    pid: int
    fault: str = ""
    """Why it did not answer by itself. The rest is then what it last noted, if that is known."""
    step: int = 0
    phase: str = ""
    still: float = 0.0
    """For how many seconds it has not got on."""
    waiting: str = ""
    """What its host waits for within Shardwise."""
    operations: int = 0
    collectives: int = 0
    """How many gathers and reduces it has started, and how many collectives of the program's own."""
    awaits_device: bool = False
    """It stands still, and the last collective that it gave its GPU has not finished."""
    host_bytes: int = 0
    device_bytes: int = 0
    told: int = 0
    """How many of the messages about this standstill it has printed."""
    samples: list[list[float]] = field(default_factory=list)
    """Each is a `slow.Sample`."""
    stack: list[str] = field(default_factory=list)
    """The innermost frame comes last."""

    @property
    def label(self) -> str:
        return f"rank {self.rank} (process {self.pid} on {self.host})"


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]
