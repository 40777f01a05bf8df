"""The keys of the rendezvous store through which launchers and the ranks of an elastic job inform each other."""

ELASTIC = "elastic"
"""Set once the ranks can go on without one of them."""
FAILED = "failed"
"""The message of the exception that ended the job."""
ENDED = "ended"
"""Set when a member's program ends outside `Elastic.run`. No joiner will be taken in any more."""
COMPLETE = "complete"
"""Set by a program whose results are all on disk. A rank that dies after that is no failure."""
CURRENT = "current"
"""In a launcher's own store: the address of the job's, once that has moved."""
JOINERS = "joiners"
"""A line for each process that has asked to join."""


def exited(member: str) -> str:
    """Set by a launcher whose process has gone."""
    return f"exited/{member}"


def invitation(member: str) -> str:
    """Set for a joiner that the others have taken in."""
    return f"invitation/{member}"


def refusal(member: str) -> str:
    """Why a joiner will not be taken in."""
    return f"refusal/{member}"


def dropped(member: str) -> str:
    """Set by the others once they have decided to go on without it."""
    return f"dropped/{member}"
