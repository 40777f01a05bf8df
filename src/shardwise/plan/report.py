"""A plan as text for a terminal."""

import math
from collections.abc import Iterator

from shardwise.plan.changes import GB, Change, Options
from shardwise.plan.footprint import Choice
from shardwise.plan.request import PASSED_ON, USABLE, Request
from shardwise.plan.search import MB, PROCESS_BYTES, Planner, Way
from shardwise.train.settings import OPTIMIZERS

_COLUMNS = ["Strategy", "Options", "State", "Peak ", "Recomputed ", "Host/rank", "Host", "Network", "Host link"]


def size(count: float) -> str:
    scale, unit = next((pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if count >= pair[0]), (1e3, "kB"))
    return f"{count / scale:,.1f} {unit}" if count else "0"


def overview(planner: Planner) -> str:
    """What was planned for, and a row for each strategy and option."""
    request, skeleton, activations, (rows, length) = (
        planner.request,
        planner.skeleton,
        planner.activations,
        planner.shape,
    )
    trained = f", {skeleton.trainable:,} trained" if skeleton.trainable < skeleton.parameters else ""
    trained += f", {skeleton.quantized:,} as NF4" * bool(skeleton.quantized)
    optimizer = OPTIMIZERS[request.optimizer]
    sizes = request.settings.sizes
    split = f", split over {sizes.context} ranks" * (sizes.context > 1)
    split += f", with each layer on {sizes.tensor} ranks" * (sizes.tensor > 1)
    split += f", with experts on {sizes.expert} ranks" * (sizes.expert > 1)
    split += f", in tiles of {request.tile_tokens:,}" * bool(request.tile_tokens)
    split += ", with recomputed inputs on the host" * request.offload_inputs
    method = "" if activations.traced else " (rough: this model cannot be traced without weights)"
    lines = [
        f"{request.model}: {skeleton.parameters:,} parameters{trained}, in {request.precision} with {optimizer}",
        f"Ranks: {request.ranks:,}, with {request.local_ranks} on a host. "
        f"Microbatches per rank and step: {request.microbatches}, of {rows} x {length:,} tokens{split}.",
        f"Activations: about {size(activations.peaks[0])}, or {size(activations.peaks[-1])} with --recompute{method}.",
        "",
        *_aligned([_COLUMNS, *(_row(planner, choice) for choice in _shown(planner))]),
        "",
        "State: a device's weights, gradients and optimizer state. Peak: that, gathered units and activations.",
        "Recomputed: the peak with --recompute. Host/rank: a rank's offloaded state, its copy of a checkpoint,",
        f"and {size(PROCESS_BYTES)} for its process. Host: that of all ranks on one. "
        "Network, Host link: a rank's traffic in a step.",
    ]
    if limits := _limits(request):
        lines.append(f"* fits {limits}.")
    return "\n".join(lines)


def advice(planner: Planner, way: Way) -> str:
    """The figures of the fastest way that fits, and as the last line its flags."""
    request, footprint, blocks = planner.request, way.footprint, planner.activations.blocks
    without = planner.way(way.choice, way.recomputed).footprint
    device = size(way.peak) + f", with {way.recomputed} of {blocks} blocks recomputed" * bool(way.recomputed)

    def traffic(now: int, unkept: int) -> str:
        return f"{size(now)} a step" + f", or {size(unkept)} without --keep-bytes" * (now < unkept)

    given = {name: getattr(request, name) for name in PASSED_ON if getattr(request, name) != getattr(Request, name)}
    lines = [
        "Fastest that fits:" if request.memory else "Fastest, with no --memory to fit:",
        f"  Device     {device}",
        f"  Host       {size(way.per_host)}, and {size(way.host_per_rank)} for a rank",
        f"  Network    {traffic(footprint.network, without.network)}",
        *[f"  Host link  {traffic(footprint.host_link, without.host_link)}"] * bool(without.host_link),
        "As flags for `shardwise train`:",
        f"  {_way_flags(planner, way)} {_flags({'precision': request.precision} | given)}",
    ]
    return "\n".join(lines)


def alternatives(changes: list[Change]) -> str:
    rows = [
        [_flags(options), _way_flags(planner, way), *map(size, (way.peak, way.host_per_rank, way.per_host))]
        for options, planner, way in changes
    ]
    lines = [
        "Nothing fits. Each of these changes would do:",
        "",
        *_aligned([["Change", "The fastest way then", "Peak", "Host/rank", "Host"], *rows]),
    ]
    if changes[0].planner.request.host_memory is None:
        lines += ["", "Each needs the host memory in its row. Give --host-memory to see only what your hosts can hold."]
    return "\n".join(lines)


def verdict(planner: Planner, changes: list[Change]) -> str:
    """Which limit binds, and the smallest change, with all that it needs."""
    ways = planner.leanest
    peak, per_host = min(way.peak for way in ways), min(way.per_host for way in ways)
    on_device = [way.per_host for way in ways if way.peak <= planner.device_room]
    if on_device:
        cause = f"Host memory binds: what fits the device takes at least {size(min(on_device))} on a host"
    elif per_host <= planner.host_room:
        cause = f"Device memory binds: the leanest way takes {size(peak)}"
    else:
        cause = f"Both limits bind: no way takes less than {size(peak)} on a device, or {size(per_host)} on a host"
    text = f"Nothing fits {_limits(planner.request)}. {cause}. The smallest change is {_with_needs(changes[0])}."
    frugal = min(changes, key=lambda change: change.way.per_host)
    if planner.request.host_memory is None and frugal.way.per_host < changes[0].way.per_host / 2:
        text += f" The one that asks least of a host is {_with_needs(frugal)}."
    return text


def _with_needs(change: Change) -> str:
    way = change.way
    return f"{_flags(change.options)}, which takes {size(way.peak)} on a device and {size(way.per_host)} on a host"


def _shown(planner: Planner) -> Iterator[Choice]:
    possible = planner.choices()
    for strategy in planner.strategies:
        alone = [
            Choice(strategy),
            Choice(strategy, residual=True),
            Choice(strategy, grad_dtype="bf16"),
            Choice(strategy, residual=True, grad_dtype="bf16"),
            Choice(strategy, offload_state=1.0),
            Choice(strategy, offload=True),
        ]
        yield from (choice for choice in alone if choice in possible)


def _row(planner: Planner, choice: Choice) -> list[str]:
    plain, recomputed = planner.way(choice), planner.way(choice, planner.activations.blocks)
    is_limited, footprint = bool(_limits(planner.request)), plain.footprint
    peaks = [size(way.peak) + ("*" if is_limited and planner.fits(way) else " ") for way in (plain, recomputed)]
    others = map(size, (plain.host_per_rank, plain.per_host, footprint.network, footprint.host_link))
    return [choice.strategy, " ".join(choice.options()), size(footprint.device), *peaks, *others]


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i]) for i, cell in enumerate(row))


def _way_flags(planner: Planner, way: Way) -> str:
    flags = [f"--strategy {way.choice.strategy}", *way.choice.options()]
    if way.recomputed:
        is_all = way.recomputed == planner.activations.blocks
        flags.append("--recompute" if is_all else f"--recompute-units {way.recomputed}")
    request = planner.request
    flags += ["--offload-inputs"] * bool(request.offload_inputs and way.recomputed)
    flags += [f"--tile-tokens {request.tile_tokens}"] * bool(request.tile_tokens)
    flags += [f"--{name} {count}" for name, count in request.settings.sizes._asdict().items() if count > 1]
    if way.footprint.kept:
        flags.append(f"--keep-bytes {math.ceil(way.footprint.kept / MB)}MB")
    return " ".join(flags)


def _flags(options: Options) -> str:
    spelled = {name: f"{value // GB}GB" if name.endswith("memory") else value for name, value in options.items()}
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in spelled.items())


def _limits(request: Request) -> str:
    limits = {"device": request.memory, "host": request.host_memory}
    return " and ".join(f"in {USABLE:.0%} of a {name}'s {size(limit)}" for name, limit in limits.items() if limit)
