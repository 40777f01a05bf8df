"""The weight-transfer engine in each of vLLM's workers. Importing this registers it."""

import socket
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from vllm.distributed.parallel_state import get_world_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from shardwise.errors import DamagedError, ShardwiseError
from shardwise.object_store import locate
from shardwise.rollout.transfer import listed
from shardwise.rollout.updates.manifest import FORMAT, Manifest
from shardwise.rollout.updates.mirror import Mirror, mapped
from shardwise.rollout.updates.recipes import weights_from
from shardwise.rollout.vllm_reload import DryRun, checked_reload


@dataclass
class Fetch(WeightTransferInitInfo):
    folder: str
    chain: list[list[Any]]


@dataclass
class Swap(WeightTransferUpdateInfo):
    label: str


class MirrorEngine(WeightTransferEngine):
    """The first worker on each host keeps the mirror, and all of that host's workers load from it."""

    init_info_cls, update_info_cls = Fetch, Swap
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_quantized = self.model_config.quantization is not None
        self._mirror = Mirror() if get_world_group().local_rank == 0 else None
        self._dry_run = DryRun(self.model, is_quantized=self._is_quantized)
        self._fitting: object = None
        """The tensors and recipes that the last dry run found to cover the model."""
        self._fetcher = ThreadPoolExecutor(1, "shardwise-fetch")
        self._fetch: tuple[str, Future[None]] | None = None
        self._borrowed: tuple[object, dict[str, torch.Tensor]] = None, {}

    def init_transfer_engine(self, init_info: Fetch) -> None:
        """It returns at once, as a worker generates nothing while it is in a call."""
        if self._fetch is not None:
            self._fetch[1].cancel()
        self._fetch = init_info.chain[-1][0], self._fetcher.submit(self._prepare, init_info)

    def progress(self) -> dict[str, Any]:
        if self._fetch is None:
            return {"label": None, "is_done": True, "error": None, "is_damage": False}
        label, fetch = self._fetch
        error = fetch.exception() if (is_done := fetch.done()) else None
        text = error and (str(error) if isinstance(error, ShardwiseError | OSError) else repr(error))
        return {
            "label": label,
            "is_done": is_done,
            "error": text,
            "is_damage": isinstance(error, DamagedError | OSError),
        }

    def start_weight_update(self) -> None:
        """All of a swap is in `receive_weights`, so that no request finds the layers taken apart."""

    def finish_weight_update(self) -> None:
        """As `start_weight_update`."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """vLLM's own fails where there is no accelerator to synchronize."""
        if self.device.type == "cpu":
            self.receive_weights(self.parse_update_info(update_info))
        else:
            super().update_weights(update_info)

    def receive_weights(self, update_info: Swap) -> None:
        manifest, tensors = self._mirrored(update_info.label)
        reload = partial(self._reload, weights_from(manifest.recipes, tensors, self.device))
        if unwritten := checked_reload(self.model, reload, is_quantized=self._is_quantized):
            raise ShardwiseError(f"The swap did not replace {listed(unwritten)}.")

    def shutdown(self) -> None:
        self._fetcher.shutdown(wait=False, cancel_futures=True)

    def _prepare(self, fetch: Fetch) -> None:
        if (mirror := self._mirror) is None:
            return
        mirror.fetch(locate(fetch.folder), fetch.chain)
        if self._fitting != (outline := (mirror.manifest.tensors, mirror.manifest.recipes)):
            cure = "Start the server from the trainer's model."
            try:
                unwritten = self._dry_run.unwritten(weights_from(outline[1], mirror.tensors, torch.device("cpu")))
            except (AssertionError, KeyError, RuntimeError, ValueError) as error:
                if isinstance(error, ShardwiseError):
                    raise
                raise ShardwiseError(f"Its model cannot take the trainer's weights ({error!r}). {cure}") from error
            if unwritten:
                raise ShardwiseError(f"The trainer's weights would not replace its {listed(unwritten)}. {cure}")
            self._fitting = outline

    def _mirrored(self, label: str) -> tuple[Manifest, dict[str, torch.Tensor]]:
        """Collective over the workers, which all raise unless every host has this version."""
        world, host, mirror = get_world_group(), socket.gethostname(), self._mirror
        progress = self.progress()
        is_ready = progress["label"] == label and progress["is_done"] and not progress["error"]
        own = is_ready, {host: (mirror.path, mirror.manifest.tensors, mirror.manifest.recipes)} if mirror else {}
        reports: list[Any] = [own] * world.world_size
        if world.world_size > 1:
            dist.all_gather_object(reports, own, world.cpu_group)
        if not all(is_ready for is_ready, _ in reports):
            raise ShardwiseError(f"{label} has not been fetched.")
        if mirror:
            return mirror.manifest, mirror.tensors
        path, specs, recipes = next(offer[host] for _, offer in reports if host in offer)
        if self._borrowed[0] != specs:  # A mirror gets new memory only for other tensors.
            self._borrowed = specs, mapped(path, specs)
        return Manifest(specs, recipes, []), self._borrowed[1]

    def _reload(self, weights: Any) -> None:
        initialize_layerwise_reload(self.model)
        self.model.load_weights(weights)
        finalize_layerwise_reload(self.model, self.model_config)


class Extension:
    """vLLM makes these methods of its worker, which `/collective_rpc` can call."""

    vllm_config: Any
    weight_transfer_engine: MirrorEngine

    def shardwise_progress(self) -> dict[str, Any]:
        return self.weight_transfer_engine.progress()

    def shardwise_describe(self) -> dict[str, Any]:
        config = self.vllm_config.model_config
        fields = config.hf_config.to_dict() | {"_name_or_path": "", "transformers_version": ""}
        return {
            "format": FORMAT,
            "dtype": str(config.dtype),
            "positions": config.max_model_len,
            "model": xxhash.xxh3_64_hexdigest(repr((sorted(fields.items()), config.quantization)).encode()),
            "logprobs": config.logprobs_mode,
            "replicas": self.vllm_config.parallel_config.data_parallel_size,
            "has_engine": isinstance(self.weight_transfer_engine, MirrorEngine),
        }


WeightTransferEngineFactory.register_engine("shardwise", MirrorEngine)
