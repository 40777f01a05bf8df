"""A DeepSpeed checkpoint under the names and shapes of the model's `state_dict`."""

import heapq
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from shardwise.checkpoint.formats.deepspeed.archive import Archive, Files, Member, Span
from shardwise.checkpoint.formats.deepspeed.extras import Surroundings, plain_of
from shardwise.checkpoint.formats.deepspeed.folder import PARALLEL_CURE, Listing, list_files
from shardwise.checkpoint.formats.deepspeed.names import model_archive
from shardwise.checkpoint.formats.deepspeed.optimizer import optimizer_data
from shardwise.checkpoint.formats.deepspeed.partitions import MASTER, Layout, Placement, span_from_json
from shardwise.checkpoint.formats.deepspeed.pickles import SavedTensor
from shardwise.checkpoint.formats.deepspeed.provenance import compare_steps, compare_weights
from shardwise.checkpoint.schema.contents import EXTRA_STATE, MODEL, OPTIMIZER, Key, Metadata, Plain, Spec
from shardwise.comm import HostGroup
from shardwise.errors import CheckpointError
from shardwise.object_store import AnyPath


class _Source(NamedTuple):
    spans: list[Span]
    """By saving rank."""
    placement: Placement
    strided: SavedTensor | None = None
    """The tensor, if it is whole in the model file but not in row-major order."""


class ZeroReader:
    """Opening it is collective.

    The loading ranks share out the saving ranks' files, so each header is parsed once and each CRC computed once. A CRC
    covers a whole partition, of which every loading rank may need a little.
    """

    def __init__(self, folder: AnyPath, host_group: HostGroup) -> None:
        self.metadata = Metadata({})
        self._sources: dict[Key, _Source] = {}
        self._files = Files(folder)
        self._first: Archive | None = None
        self._layout: Layout | None = None
        self._absent: list[str] = []
        try:
            self._open(folder, host_group)
        except BaseException:
            self.close()
            raise

    def plain(self) -> Plain:
        layout, folder = self._layout, self._files.folder
        with self._files.blaming(self._model.name):
            plain = plain_of(self._model, self._first, self._surroundings)
            plain.per_rank = [None] * (layout.ranks if layout else 1)
            # Stages 2 and 3 list the frozen parameters, even if there are none, unless told to leave them out.
            is_listed = self._model.tree.get("frozen_param_shapes", {}) is not None
            plain.trainable_only = layout is not None and layout.stage in (2, 3) and not is_listed
            if self._absent and not plain.trainable_only:
                _warn(f"{folder} has no values for {', '.join(self._absent[:5])}: ZeRO-3 saves only what it optimizes.")
            if layout is None:
                is_zero = self._model.tree.get("param_shapes") is not None
                why = "has no optim_states.pt files" if is_zero else "was saved without ZeRO, which names no parameters"
                _warn(f"{folder} {why}, so the optimizer and its master weights are left out.")
            elif layout.optimizer.fault:
                _warn(
                    f"The optimizer's state in {folder} is left out: {layout.optimizer.fault}. The weights still load."
                )
            else:
                compare_steps(self._model, layout.optimizer, plain.objects.get("lr_scheduler", {}))
                names = [list(group.shapes) for group in layout.groups]
                config = plain.extra.get("ds_config")
                plain.optimizers[OPTIMIZER] = optimizer_data(layout.optimizer, names, config, str(folder))
        return plain

    def verify(self, key: Key, start: int, stop: int) -> None:
        spans, placement, _ = self._sources[key]
        for rank, _, _ in placement.cuts(start, stop):
            self._files.verify(spans[rank].member)

    def read(self, key: Key, start: int, out: torch.Tensor) -> None:
        spans, placement, strided = self._sources[key]
        out, done = out.detach(), 0
        if strided:
            out.copy_(self._files.read_whole(spans[0], strided).reshape(-1)[start : start + len(out)])
            return
        for rank, first, count in placement.cuts(start, start + len(out)):
            self._files.read(spans[rank], first, out[done : done + count])
            done += count

    def close(self) -> None:
        self._files.close()

    def _open(self, folder: AnyPath, host_group: HostGroup) -> None:
        doing = f"Could not read {folder}"
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            listing = list_files(folder) if host_group.rank == 0 else None
        # `latest` may move on meanwhile, so rank 0 says which save this is.
        agreed = host_group.exchange(
            listing and [listing.tag, [*listing.models.items()], [*listing.optimizers.items()]]
        )
        tag, models, optimizers = agreed[0]
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            self._open_first_files(Listing(folder / tag if tag else folder, tag, dict(models), dict(optimizers)))
            own = []
            if layout := self._layout:
                for rank in range(host_group.rank, layout.ranks, host_group.size):
                    own.append(layout.spans_of(rank))
                    compare_weights(self._model, layout, rank, own[-1])
        shares = host_group.exchange(own)
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            by_rank = [shares[rank % len(shares)][rank // len(shares)] for rank in range(sum(map(len, shares)))]
            spans = [list(map(span_from_json, column)) for column in zip(*by_rank, strict=True)]
            with self._files.blaming(self._model.name):
                self._list_tensors(dict(zip(layout.dtypes if layout else (), spans, strict=True)))
        if host_group.size > 1:
            self._check_together(host_group, doing)

    def _open_first_files(self, listing: Listing) -> None:
        self._files = Files(listing.folder)
        self._model = model_archive(self._files, listing.models[0])
        with self._files.blaming(self._model.name):
            _refuse_model_parallelism(self._model.tree, listing.folder)
        if listing.optimizers:
            self._first = self._files.archive(listing.optimizers[0])
            self._layout = Layout(listing, self._model, self._first)
        self._surroundings = Surroundings(listing.folder)
        self.metadata.config = self._surroundings.json("config.json")
        self.metadata.generation_config = self._surroundings.json("generation_config.json")

    def _list_tensors(self, spans: dict[tuple[int | str, str], list[Span]]) -> None:
        """The model file lists the whole `state_dict`. At stage 3, each parameter in it is empty."""
        layout, model = self._layout, self._model
        module = {name: saved for name, saved in model.tree["module"].items() if not name.endswith(EXTRA_STATE)}
        whole = {name: model.span(saved) for name, saved in module.items()}
        buffers = dict.fromkeys(name for name in model.tree.get("buffer_names", ()) if name in module)
        partitioned: dict[str, tuple[int | str, tuple[int, ...], Placement]] = {}
        if layout:
            partitioned |= {name: (name, shape, layout.frozen_placement(name)) for name, shape in layout.frozen.items()}
            for index, group in enumerate(layout.groups):
                partitioned |= {name: (index, shape, group.placements[name]) for name, shape in group.shapes.items()}
        aliases = _aliases({name: module[name] for name in module if name not in buffers}, partitioned, model.tree)
        skipped = {alias for names in aliases.values() for alias in names} | buffers.keys()
        for name in [*(name for name in module | partitioned if name not in skipped), *buffers]:
            key, saved, others = Key(MODEL, name), module.get(name), tuple(aliases.get(name, ()))
            if layout and name in partitioned:
                owner, shape, placement = partitioned[name]
                had = saved.dtype if saved else None
                dtype = layout.dtypes.get((owner, MASTER), had or torch.float32)
                if isinstance(owner, str) and had not in (None, dtype):
                    raise CheckpointError(
                        f"{name} in {self._files.folder} is quantized by ZeRO++, which does not save its scales. Save "
                        "with exclude_frozen_parameters=True, and take the frozen weights from where they came."
                    )
                self.metadata.specs[key] = Spec(torch.Size(shape), dtype, others, None if had == dtype else had)
                self._sources[key] = _Source(spans.get((owner, MASTER), []), placement)
            elif layout and layout.is_stage3 and name not in buffers and not module[name].numel:
                self._absent.append(name)
            else:
                saved = module[name]
                self.metadata.specs[key] = Spec(torch.Size(saved.shape), saved.dtype, others)
                self._sources[key] = _Source(
                    [whole[name]], Placement(saved.numel), None if saved.is_contiguous else saved
                )
        if layout is None:
            return
        for index, moments in enumerate(layout.optimizer.moments):
            for name, shape in layout.groups[index].shapes.items():
                for state_key, moment in moments.items():
                    key = Key(OPTIMIZER, name, state_key)
                    self.metadata.specs[key] = Spec(torch.Size(shape), moment.dtype)
                    self._sources[key] = _Source(spans[index, state_key], layout.groups[index].placements[name])

    def _check_together(self, host_group: HostGroup, doing: str) -> None:
        """Collective. `verify` is not, so all CRCs are computed now. A wrong one counts only if it is needed."""
        lists = {id(source.spans): source.spans for source in self._sources.values()}
        members = {span.member for spans in lists.values() for span in spans if span.numel}
        loads, own = [(0, rank) for rank in range(host_group.size)], []
        for member in sorted(members, key=lambda member: (-member.size, member)):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + member.size, rank))
            own += [member] if rank == host_group.rank else []
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            found = [(member, self._files.check(member), self._files.starts.get(member)) for member in sorted(own)]
        for fields, fault, start in (entry for share in host_group.exchange(found) for entry in share):
            self._files.faults[Member(*fields)] = fault
            if start is not None:
                self._files.starts[Member(*fields)] = start


def _refuse_model_parallelism(tree: dict[str, Any], folder: AnyPath) -> None:
    """The files' names show it too, unless some are on another host."""
    degrees = tree.get("checkpoint_parallel_dimensions") or {"tp_degree": tree.get("mp_world_size", 1)}
    kinds = {
        "pipeline": tree["module"] is None or degrees.get("pp_degree", 1) > 1,
        "tensor": degrees["tp_degree"] > 1,
        "expert": tree.get("num_experts") or tree.get("ds_autoep_layers"),
    }
    for kind in (kind for kind, is_used in kinds.items() if is_used):
        raise CheckpointError(f"{folder} was saved with {kind} parallelism. {PARALLEL_CURE}")


def _aliases(module: dict[str, SavedTensor], partitioned: dict[str, Any], tree: dict[str, Any]) -> dict[str, list[str]]:
    """The other names of each tied weight.

    Its names share a storage, even the empty one of stage 3. `shared_params` comes second: early releases lack it, and
    it misses a module that is used twice.
    """
    names_of = defaultdict(list)
    first_names: dict[str, str] = {}
    for name, saved in module.items():
        names_of[saved].append(name)
    for saved, names in names_of.items():
        known = [name for name in names if name in partitioned]
        if len(known) == 1 or (not known and saved.numel):
            first_names |= dict.fromkeys(names, (known or names)[0])
    shared = tree.get("shared_params") or {}
    if isinstance(shared, dict) and not shared.keys() & partitioned.keys():  # Some releases tie all empty tensors.
        tied = {name: first for name, first in shared.items() if name in module and not module[name].numel}
        first_names = {name: first for name, first in tied.items() if first in partitioned} | first_names
    aliases = defaultdict(list)
    for name, first in first_names.items():
        if name != first:
            aliases[first].append(name)
    return aliases


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
