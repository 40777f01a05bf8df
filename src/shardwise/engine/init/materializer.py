"""The first values of a model on the meta device: from files, from rank 0, or from an initialiser."""

import json
import os
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor, nn

from shardwise.comm import HostGroup, trim_heap
from shardwise.engine.init.meta_initializer import MetaInitializer, Step
from shardwise.engine.init.quantizing import Quantizer
from shardwise.engine.model.sharded_model import ShardedModel
from shardwise.engine.storage.flat import FlatParam, ShardedParam
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import CheckpointError, ShardwiseError
from shardwise.weights.adapters import FreshAdapters, refuse_trained_adapters
from shardwise.weights.constants import never_initialised, plain_attributes, recompute
from shardwise.weights.custom import CustomInit, CustomInitDetector
from shardwise.weights.defaults import CopiedModules, Initialiser, library_initialiser, reset, tied_later
from shardwise.weights.files import read_entries, sample_digest
from shardwise.weights.location import Weights
from shardwise.weights.matching import Match, kept_in_fp32, match, saved_tensors
from shardwise.weights.meta import replace_data
from shardwise.weights.sources import TensorSource

WeightsChoice = str | os.PathLike[str] | Weights | None


def at_one_commit(weights: WeightsChoice, host_group: HostGroup) -> Weights | None:
    """Only rank 0 asks the hub where a branch points, as it could move between two ranks' questions. Collective."""
    with host_group.raise_on_all_ranks():
        chosen = weights if weights is None or isinstance(weights, Weights) else Weights(weights)
        asked = repr(chosen)
        commit = chosen.commit() if chosen and host_group.rank == 0 else None
    first_asked, commit = json.loads(host_group.broadcast_bytes(json.dumps([asked, commit]).encode()))
    return replace(chosen, revision=commit) if chosen and commit and asked == first_asked else chosen


class Materializer:
    """Making one reads only the files' headers. No parameter gets values before all ranks have all their pieces."""

    def __init__(self, model: nn.Module, weights: Weights | None, init: Initialiser | None) -> None:
        if init is not None and not callable(init):
            raise ShardwiseError(f"init= takes a function of one module, not a {type(init).__name__}.")
        self._model, self._init = model, init
        self._weights = weights
        self._match = Match({}, set(), [])
        self._names = {tensor: name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        self._saved = set(saved_tensors(model).values())
        self._adapters, self._library = FreshAdapters(model), library_initialiser(model)
        self._fresh: set[Tensor] = set()
        """The tensors for which neither the files nor rank 0 have values."""
        self._copies, self._tied_later = CopiedModules(model), tied_later(model)
        self._customs: list[CustomInit] = []
        """What the defaults would get wrong, and `init` has not yet been seen to set."""
        self._tried: set[Tensor] = set()
        self._quantized: dict[Tensor, TensorSource | None] = {}
        """The parts that `quantize=` makes of weights that no file has, with their values if this rank has any."""
        self._seed = 0
        self.summary = f"{'an' if init else 'no'} init= and no weights="
        """What all ranks must agree on."""
        for tensor in never_initialised(model):
            if not sharded_param_of(tensor):
                replace_data(tensor, tensor.to("meta"))
        if self._weights is not None:
            if not any(parameter.is_meta for parameter in model.parameters()):
                raise ShardwiseError(
                    "weights= is for a model on the meta device, and this one has values already. Build it within "
                    "`with torch.device('meta'):`, or leave weights= out."
                )
            files = self._weights.files()
            self._match = match(model, read_entries(files))
            self.summary = f"{'an' if init else 'no'} init= and weight files with the digest {sample_digest(files)}"
            for tensor in kept_in_fp32(model):
                if param := sharded_param_of(tensor):
                    param.dtype = torch.float32
                else:
                    replace_data(tensor, tensor.detach().float())

    def quantize(self, quantizer: Quantizer) -> None:
        for weight in quantizer.weights:
            source = self._match.sources.get(weight)
            parts = quantizer.replace(weight, source)
            (self._quantized if source is None else self._match.sources).update(parts)  # type: ignore[arg-type]
        if quantizer.weights:
            self._names |= {tensor: name for name, tensor in self._model.named_parameters()}

    def given_values(self, param: ShardedParam, start: int, stop: int) -> Tensor:
        """A range of a parameter that this does not supply, from the model as it was given. Each is asked for once."""
        if source := self._quantized.pop(param.parameter, None):
            return source.part(start, stop - start, param.dtype)
        return param.parameter.detach().reshape(-1)[start:stop]

    def fill_buffers(self, host_group: HostGroup, *, broadcast: bool) -> None:
        """Decide by rank 0's model what must be initialised, and give values to the buffers. Collective."""
        lacking = [name for tensor, name in self._names.items() if self._lacks_values(tensor)]
        self._seed = int(torch.randint(2**62, (), device="cpu")) if self._needs_seed() else 0
        lacking, self._seed = json.loads(host_group.broadcast_bytes(json.dumps([lacking, self._seed]).encode()))
        by_name = {name: tensor for tensor, name in self._names.items()}
        self._fresh = {by_name[name] for name in lacking}
        with host_group.raise_on_all_ranks():
            self._check(broadcast)
            values = self._buffer_values()
        for tensor, value in values.items():
            replace_data(tensor, value)
        if (unused := self._match.unused) and host_group.rank == 0:
            message = f"The model has no place for {len(unused)} tensors of {self._weights}, such as {unused[0]}."
            warnings.warn(message, stacklevel=4)

    def supplies(self, param: ShardedParam) -> bool:
        """Whether the parameter's values come from here, and not from the model as it was given."""
        return param.parameter in self._match.sources or param.parameter in self._fresh

    def pieces(self, model: ShardedModel, *, read: bool) -> dict[FlatParam, Tensor]:
        """This rank's piece of each flat of which anything is supplied. The rest, or without `read` all, is zeros."""
        device = "cpu" if model.on_host else model.mesh.device
        pieces = {
            flat: torch.zeros(flat.layout.piece, dtype=flat.master_dtype, device=device)
            for flat in model.flats
            if any(map(self.supplies, flat.params))
        }
        if not read:
            return pieces
        fresh: dict[str, list[ShardedParam]] = {}
        for param in model.params:
            if param.parameter in self._fresh:
                fresh.setdefault(param.flat.unit_name, []).append(param)
        with MetaInitializer(self._model) if fresh else nullcontext() as initializer:
            # Every rank makes each unit in full from the same seed, so the world size cannot matter.
            for seed, params in enumerate(fresh.values(), self._seed + 1):
                assert initializer is not None
                values = self._initialise(initializer, [param.parameter for param in params], seed)
                for param in params:
                    pieces[param.flat][param.region] = param.part_of(values.pop(param.parameter)).to(param.dtype)
                trim_heap()
        for param in model.params:
            if (source := self._match.sources.get(param.parameter)) and param.start < param.stop:
                _read(source, param, pieces[param.flat][param.region])
        return pieces

    def _lacks_values(self, tensor: Tensor) -> bool:
        return tensor.is_meta and tensor not in self._match.sources and not self._quantized.get(tensor)

    def _needs_seed(self) -> bool:
        """A model that the files cover leaves the user's generator alone, as it would in `from_pretrained`."""
        return any(map(self._lacks_values, self._names if self._init else self._saved))

    def _check(self, broadcast: bool) -> None:
        awaited = [name for t, name in self._names.items() if self._lacks_values(t) and t not in self._fresh]
        if awaited and not broadcast:
            raise ShardwiseError(f"{awaited[0]} is on the meta device here but not on rank 0. Leave broadcast=True.")
        refuse_trained_adapters(self._model, self._fresh)
        if name := next((self._names[part] for part in self._quantized if part in self._fresh), None):
            raise ShardwiseError(
                f"{name} is on the meta device, and quantize= needs its values. Pass weights= that have it, or build "
                "the model on the CPU."
            )
        if self._weights is None:
            return
        # A constructor's placeholder, such as a mean of 0, must not pass for a trained statistic.
        for module in self._model.modules():
            if any(parameter in self._match.sources for parameter in module.parameters(recurse=False)):
                self._fresh |= (set(module.buffers(recurse=False)) & self._saved) - self._match.sources.keys()
        missing = (self._fresh & self._saved) - self._adapters.tensors - self._match.optional
        if missing and self._init is None:
            self._refuse_unset(missing)

    def _buffer_values(self) -> dict[Tensor, Tensor]:
        buffers = list(self._model.buffers())
        attributes = [tensor for module in self._model.modules() for tensor in plain_attributes(module).values()]
        constants = {b for b in buffers if b in self._fresh and (b not in self._saved or self._has_default(b))}
        constants |= {tensor for tensor in attributes if tensor.is_meta}
        values = recompute(self._model, constants, as_loaded=self._weights is not None)
        self._find_customs(self._fresh - values.keys() - self._adapters.tensors)
        self._set_attributes(values)
        if rest := [buffer for buffer in buffers if buffer in self._fresh and buffer not in values]:
            with MetaInitializer(self._model) as initializer:
                values |= {b: value.to(b.dtype) for b, value in self._initialise(initializer, rest, self._seed).items()}
        for buffer in buffers:
            if source := self._match.sources.get(buffer):
                values[buffer] = source.full(buffer.dtype)
            elif buffer.is_meta and buffer not in values:  # Rank 0's values are about to arrive.
                values[buffer] = torch.zeros(buffer.shape, dtype=buffer.dtype, device="cpu")
        return values

    def _find_customs(self, tensors: set[Tensor]) -> None:
        tensors = {tensor for tensor in tensors if tensor.is_meta}
        if self._weights is not None or not tensors:  # What the files lack gets no defaults, bar those of a library.
            return

        def as_built(module: nn.Module) -> None:
            if module not in self._copies.modules:
                reset(module)

        with MetaInitializer(self._model) as initializer:
            resets = initializer.count_writes(Step(as_built, tensors, self._tied_later))
            library = initializer.count_writes(Step(self._library, tensors, self._tied_later))
        self._customs = list(
            CustomInitDetector(self._model, resets, {tensor for tensor in tensors if library[tensor]}).customs()
        )
        if self._customs and self._init is None:
            self._refuse_custom(self._customs[0])

    def _try_init(self, initializer: MetaInitializer, tensors: list[Tensor]) -> None:
        customs = {tensor for custom in self._customs for tensor in custom.tensors}.intersection(tensors)
        if self._init is None or not customs:
            return
        written = initializer.written_by(Step(self._init, customs))
        self._tried |= customs
        self._customs = [custom for custom in self._customs if not custom.tensors & written]
        for custom in self._customs:
            if custom.tensors <= self._tried:
                self._refuse_custom(custom)

    def _refuse_custom(self, custom: CustomInit) -> NoReturn:
        name = next(name for tensor, name in self._names.items() if tensor in custom.tensors)
        cure = "Make init= set it" if self._init else "Pass init=, a function of a module, to set it"
        raise ShardwiseError(
            f"{name} {custom.cause}. On the meta device that leaves no values, and the default initialisers would give "
            f"other ones. {cure}, or pass weights=, or build the model on the CPU."
        )

    def _set_attributes(self, values: dict[Tensor, Tensor]) -> None:
        """Some operations take a meta tensor without complaint, and return whatever was in memory."""

        def unset() -> dict[str, nn.Module]:
            return {
                f"{path}.{name}".lstrip("."): module
                for path, module in self._model.named_modules()
                for name, tensor in plain_attributes(module).items()
                if tensor.is_meta and tensor.numel() and tensor not in values and tensor not in self._names
                # The hooks of weight_norm and its like compute such an attribute before each forward.
                if not any(getattr(hook, "name", None) == name for hook in module._forward_pre_hooks.values())
            }

        if modules := list(unset().values()):
            with MetaInitializer(self._model) as initializer:
                for initialiser in filter(None, (reset, self._init)):
                    initializer.visit(initialiser, modules, self._seed)
        if name := next(iter(unset()), None):
            raise ShardwiseError(
                f"{name} is on the meta device, and is neither a parameter nor a buffer, so no file holds it. Assign "
                "it in init=, or build the model with only its parameters on the meta device, as "
                "accelerate.init_empty_weights does."
            )

    def _has_default(self, tensor: Tensor) -> bool:
        return self._weights is None or tensor in self._match.optional

    def _initialise(self, initializer: MetaInitializer, tensors: list[Tensor], seed: int) -> dict[Tensor, Tensor]:
        adapters = [tensor for tensor in tensors if tensor in self._adapters.tensors]
        others = [tensor for tensor in tensors if tensor not in self._adapters.tensors]
        defaulted = [tensor for tensor in others if self._has_default(tensor)]
        init = self._init or (lambda module: None)
        self._try_init(initializer, others)
        defaults = (self._copies.alike(initialiser, self._seed) for initialiser in (reset, self._library))
        steps = [Step(initialiser, defaulted, self._tied_later) for initialiser in defaults]
        values = initializer.make([*steps, Step(self._adapters, adapters), Step(init, others)], seed)
        if unset := [tensor for tensor, value in values.items() if value is None]:
            self._refuse_unset(unset)
        return {tensor: value for tensor, value in values.items() if value is not None}

    def _refuse_unset(self, tensors: Iterable[Tensor]) -> NoReturn:
        unset = set(tensors)
        first = next(tensor for tensor in self._names if tensor in unset)
        name = self._names[first]
        cure = "Make init= set all of it" if self._init else "Pass init=, a function of a module, to set it"
        if first not in self._saved:
            raise ShardwiseError(
                f"The buffer {name} is on the meta device, and no file holds it, as it is not persistent. {cure}, or "
                "build the model with only its parameters on the meta device, as accelerate.init_empty_weights does."
            )
        if self._weights is None:
            raise ShardwiseError(
                f"{name} is on the meta device, and no reset_parameters sets it. {cure}, or pass weights=."
            )
        raise CheckpointError(
            f"The files of {self._weights} lack {len(unset)} of the model's tensors, such as {name}. {cure}. If it "
            "should be tied to another, tie it before shard."
        )


def _read(source: TensorSource, param: ShardedParam, out: Tensor) -> None:
    """A master starts from the value that the parameter would hold, even if the file is more precise."""
    if out.dtype == param.dtype:
        source.read(param.start, out)
    else:
        out.copy_(source.part(param.start, out.numel(), param.dtype))
