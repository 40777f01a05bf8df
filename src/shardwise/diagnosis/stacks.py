"""Python stacks: reading them from faulthandler's dumps, telling what they are doing, and grouping ranks by them."""

import re
from collections.abc import Sequence

from shardwise.diagnosis.report import Report, capitalized
from shardwise.layout.ranks import name_ranks

_THREAD = re.compile(r"^(?:Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n?)*)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
# The frames that are left out here are also those of code that has been compiled already, or never will be.
_COMPILING = re.compile(
    r"/torch/_dynamo/(?!eval_frame|external_utils|decorators|utils)|/torch/_inductor/(?!output_code|utils|runtime/)"
    r"|/torch/fx/(passes|experimental)/|/torch/_functorch/partitioners|/triton/(compiler/|runtime/(autotuner|build))"
    r"|/torch/utils/cpp_extension| in (autotune_to_one_config|precompile)$"
)
_SAVING = re.compile(
    r"/torch/serialization\.py|/safetensors/|/(shardwise|torch/distributed)/checkpoint/| in (save|from)_pretrained$"
)
_AWAITING_SERVERS = re.compile(r"/shardwise/rollout/remote/fleet\.py:")
_LOADER = re.compile(r"/torch/utils/data/")
_COLLECTIVE = re.compile(r"/torch/distributed/(?:distributed_c10d|c10d_logger)\.py:\S+ in (\w+)$")
_MODULE_CALL = re.compile(r"/torch/nn/modules/module\.py:\S+ in _call_impl$")
_PLUMBING = re.compile(
    r"/torch/(nn/modules/module|_dynamo/(eval_frame|external_utils)|utils/_contextlib|distributed/c10d_logger)\.py:"
    r"|^<frozen (runpy|importlib)|/contextlib\.py:|/shardwise/(comm|diagnosis|launch|engine/(?!api/)\w+)/"
)
_MOST_GROUPS = 6


def parse(dump: str, thread: int) -> list[str]:
    """The stack of `thread`. On GPUs backward runs on a thread of autograd's, whose frames then continue it."""
    own: list[str] = []
    foreign: list[str] = []
    for ident, lines in _THREAD.findall(dump):
        frames = [f"{file}:{line} in {function}" for file, line, function in reversed(_FRAME.findall(lines))]
        if int(ident, 16) == thread:
            own = frames
        elif frames and not frames[0].endswith(" in _bootstrap") and not foreign:
            foreign = frames
    return own + foreign if own and own[-1].endswith(" in _engine_run_backward") else own


def long_task(stack: Sequence[str]) -> str:
    """What it does, if that is known to take long on one rank while nothing is wrong."""
    if any(map(_LOADER.search, stack)):  # A data set may read its samples as others read a checkpoint.
        return ""
    if any(map(_COMPILING.search, stack)):
        return "compiling"
    if any(map(_AWAITING_SERVERS.search, stack)):  # That wait has warnings and a timeout of its own.
        return "waiting for a rollout server"
    return "saving or loading" if any(map(_SAVING.search, stack)) else ""


def collective(stack: Sequence[str]) -> str:
    """The function of `torch.distributed` that it is in, if any."""
    names = [found[1] for frame in stack[-8:] if (found := _COLLECTIVE.search(frame))]
    return next((name for name in names if name != "wrapper"), "")


def place_in_model(stack: Sequence[str]) -> tuple[str, ...]:
    """Which module's forward it is in, and through which calls. That changes as a model runs, and not as one hangs."""
    for depth in reversed(range(len(stack) - 1)):
        if _MODULE_CALL.search(stack[depth]):
            return (*stack[:depth], stack[depth + 1].rpartition(":")[0])
    return ()


def lines_of(stack: Sequence[str], most: int) -> list[str]:
    """The innermost `most` frames that say something."""
    shown = [frame for frame in stack[:-1] if not _PLUMBING.search(frame)] + list(stack[-1:])
    return ["    ..."] * (len(shown) > most) + [f"    {frame}" for frame in shown[-most:]]


def grouped(reports: Sequence[Report], *, frames: int, groups: int | None = _MOST_GROUPS) -> list[str]:
    """Lines that give each stack once. The rarest comes first, as it is the likeliest to be at fault."""
    alike: dict[tuple[str, ...], list[Report]] = {}
    for report in reports:
        alike.setdefault((report.fault, *lines_of(report.stack, len(report.stack))), []).append(report)
    ordered = sorted(alike.values(), key=lambda members: (not members[0].fault, len(members)))
    left_out = ordered[groups - 1 : -1] if groups else []
    lines = []
    for members in ordered[: len(ordered) - len(left_out) - 1] + ordered[-1:]:
        first = members[0]
        who = first.label if len(members) == 1 else name_ranks([each.rank for each in members])
        state = first.fault or (f"waits {first.waiting}" if first.waiting else "")
        each = "" if len(members) == 1 else ", each of which"
        lines.append(f"  {capitalized(who)}" + (f"{each} {state}" if state else "") + ":" * bool(first.stack))
        lines += lines_of(first.stack, frames)
    if left_out:
        others = name_ranks([each.rank for members in left_out for each in members])
        lines.append(f"  {capitalized(others)}: {len(left_out)} other stacks. See `shardwise status --stacks`.")
    return lines
