"""Finding, checking and loading the Hugging Face model that a run starts from."""

import warnings
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from shardwise.engine import quantized_parameters
from shardwise.errors import CheckpointError, ShardwiseError, require_extra
from shardwise.launch.console import describe
from shardwise.object_store import AnyPath, ObjectPath, StoreError
from shardwise.optim import muon_parameters
from shardwise.train.balancing import Balancing
from shardwise.train.causality import check_causal
from shardwise.train.data.downloads import download, reporting_store_failures, unchanged
from shardwise.train.data.tokenizing import Lengths
from shardwise.train.fingerprint import fingerprint, version_1_fingerprint
from shardwise.train.float8 import float8_layers
from shardwise.train.folder import Record
from shardwise.train.model_files import OTHER_FILES, BucketModelFiles, ModelFiles, model_files
from shardwise.train.settings import Settings
from shardwise.weights.files import CHUNK, read_entries
from shardwise.weights.matching import kept_in_fp32, match
from shardwise.weights.meta import as_if_on_cpu, replace_data
from shardwise.weights.sources import Tied


@dataclass(frozen=True)
class Pretrained:
    """A causal language model whose files are in `folder`, but for weights in a bucket. Finding it reads no tensor."""

    name: str
    folder: Path
    config: Any
    tokenizer: Any
    weight_files: list[AnyPath]
    revision: str | None = None
    """The commit that all files are from, or None for a folder."""

    @staticmethod
    def find(name: str, *, revision: str | None = None, offline: bool = False) -> "Pretrained":
        """`name` is a folder, its URL or a hub name. What the hub's cache lacks is downloaded unless `offline`."""
        try:
            with reporting_store_failures():
                return _open(model_files(name, revision, offline=offline))
        except ShardwiseError:
            raise
        except Exception as error:  # The hub client, the tokenizers and the file formats share no root.
            raise ShardwiseError(f"Cannot open the model {name}: {describe(error).splitlines()[0]}") from error

    @cached_property
    def balancing(self) -> Balancing | None:
        """Raises if the config asks for a balancing loss that cannot be computed."""
        return Balancing.of(self.name, self.config)

    def fingerprint(self) -> str:
        """Of all the files that the model and its tokenizer are opened from."""
        others = (self.folder / name for name in OTHER_FILES)
        return fingerprint([*self.weight_files, *filter(Path.is_file, others)])

    def is_model_of(self, record: Record) -> bool:
        if record.version == 1:
            return record.recipe.model_fingerprint == version_1_fingerprint(
                self.folder / "config.json", self.weight_files
            )
        return record.recipe.model_fingerprint == self.fingerprint()

    @property
    def is_packed(self) -> bool:
        """Whether the files hold weights that bitsandbytes has quantized."""
        stored = getattr(self.config, "quantization_config", None) or {}
        return stored.get("quant_method") == "bitsandbytes" or any(stored.get(f"load_in_{n}bit") for n in (4, 8))

    def check_layers(self, settings: Settings) -> None:
        """Raise if the options that choose among layers do not suit this model."""
        if self.is_packed:
            _check_packed(self.name, settings)
        if not (settings.lora_rank or settings.float8 or settings.optimizer == "muon"):
            return
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(self.config)
            model = add_lora(model, settings) if settings.lora_rank else model
        if settings.float8:
            float8_layers(model)
        if settings.optimizer == "muon" and not any(matrix.requires_grad for matrix in muon_parameters(model)):
            raise ShardwiseError(
                "--optimizer muon would leave everything to AdamW, as no hidden matrix with two rows and columns or "
                "more is trained. Leave it out, or change --lora-rank or --lora-targets."
            )
        if settings.quantize and not quantized_parameters(model):
            raise ShardwiseError("--quantize would do nothing: this model has no frozen linear layer. Leave it out.")

    def for_sharding(self, settings: Settings, dtype: torch.dtype | str) -> tuple[torch.nn.Module, Path | str | None]:
        """The model and its `weights=`. It is on the meta device, unless only `from_pretrained` can open the files."""
        model = self._outline(dtype)
        if model is None:
            return self.load(settings, dtype), None
        model.name_or_path = self.name
        if (self.folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(self.folder)
        torch.manual_seed(settings.seed)
        if settings.lora_rank:
            with as_if_on_cpu(model):  # The adapters get the same values as in `load`.
                model = add_lora(model, settings)
        return model, self.name if isinstance(self.weight_files[0], ObjectPath) else self.folder

    def _outline(self, dtype: torch.dtype | str) -> Any:
        is_quantized = getattr(self.config, "quantization_config", None) is not None
        has_adapter = (self.folder / "adapter_config.json").exists()
        if is_quantized or has_adapter or any(path.suffix != ".safetensors" for path in self.weight_files):
            return None
        entries = read_entries(map(_readable, self.weight_files))
        if dtype == "auto":
            floats = (entry.dtype for _, entry in sorted(entries.items()) if entry.dtype.is_floating_point)
            dtype = self.config.dtype or next(floats, torch.float32)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(deepcopy(self.config), dtype=dtype)
        for tensor in kept_in_fp32(model):  # Before adapters, which take the dtype of their layer.
            replace_data(tensor, tensor.float())
        for tensor, source in match(model, entries).sources.items():
            if isinstance(source, Tied):
                try:
                    source.part(0, min(CHUNK, tensor.numel()), tensor.dtype)
                except CheckpointError as error:  # The configuration claims a tie that the weights lack.
                    if isinstance(error.__cause__, StoreError):
                        raise
                    return None
        return model

    def load(self, settings: Settings, dtype: torch.dtype | str) -> torch.nn.Module:
        """The whole model, on the host."""
        for path in self.weight_files:
            if isinstance(path, ObjectPath):
                download(path, self.folder / path.name)
        # Seeded alike on every rank, so that LoRA starts from the same values at any world size.
        torch.manual_seed(settings.seed)
        # bitsandbytes would put all of it on this rank's GPU.
        placed: dict[str, Any] = {"device_map": "cpu"} if self.is_packed else {}
        # With kernels, which newer versions use by default, `train()` on a GPU would fetch code from the Hub.
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            self.folder, dtype=dtype, output_loading_info=True, use_kernels=False, **placed
        )
        if missing := sorted(report["missing_keys"]):
            raise ShardwiseError(f"The files of {self.name} lack {len(missing)} of its weights, such as {missing[0]}.")
        model.name_or_path = self.name  # An adapter names its base model by this.
        if not settings.lora_rank:
            return model
        loaded = {param for name, param in model.named_parameters() if ".lora_" in name}
        if loaded - set((model := add_lora(model, settings)).parameters()):  # PEFT replaces them with only a warning.
            raise ShardwiseError(
                f"{self.name} has an adapter beside its weights, which the new one would replace. Merge the adapter "
                "with PEFT's merge_and_unload, and start from that model."
            )
        return model


def _check_packed(name: str, settings: Settings) -> None:
    stored = f"{name} is stored quantized by bitsandbytes"
    if not settings.lora_rank:
        raise ShardwiseError(
            f"{stored}, and such weights cannot be trained. Add --lora-rank, or use the original model."
        )
    if settings.quantize or settings.float8:
        flag = "--quantize" if settings.quantize else "--float8"
        raise ShardwiseError(f"{stored}, and {flag} takes ordinary weights. Leave it out, or use the original model.")
    require_extra("bitsandbytes", "bitsandbytes")


def _readable(path: AnyPath) -> AnyPath:
    with reporting_store_failures():
        return unchanged(path) if isinstance(path, ObjectPath) else path


def _open(files: ModelFiles | BucketModelFiles) -> Pretrained:
    name, folder = files.name, files.folder()
    # Left unset, trust_remote_code would have every rank ask at the terminal.
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    check_causal(name, config)

    files.fetch_tokenizer()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer.name_or_path = name
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens):  # What transformers makes of no files.
        raise ShardwiseError(f"{name} has no tokenizer. Save one into that folder with tokenizer.save_pretrained.")

    weight_files = files.weights()
    for path in weight_files:
        if path.suffix == ".safetensors":  # Each refuses a file that was cut short.
            safe_open(path, "pt") if isinstance(path, Path) else read_entries([_readable(path)])
    return Pretrained(name, folder, config, tokenizer, weight_files, files.commit)


def position_limit(config: Any) -> int | None:
    """The most tokens that the model takes at once, or None if it has no such limit."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def sequence_length(settings: Settings, config: Any) -> int:
    """The tokens in a window of plain text: as asked, or a default that the model has positions for."""
    limit = position_limit(config)
    if settings.seq_len and limit and settings.seq_len > limit:
        raise ShardwiseError(f"--seq-len {settings.seq_len} is more than the {limit} positions the model has.")
    return Lengths(settings.seq_len, limit).window


def stop_tokens_of(model: Any) -> list[int]:
    listed = model.generation_config.eos_token_id
    return [token for token in (listed if isinstance(listed, list) else [listed]) if token is not None]


def set_stop_tokens(model: Any, tokens: list[int]) -> None:
    """Adds to those of the model's generation config, which checkpoints and exports carry."""
    generation, own = model.generation_config, stop_tokens_of(model)
    if added := [token for token in tokens if token not in own]:
        generation.eos_token_id = own + added
        generation._from_model_config = False  # Or transformers may make it anew from the model's config.


def add_lora(model: Any, settings: Settings) -> torch.nn.Module:
    import peft

    names = [name.strip() for name in settings.lora_targets.split(",")]
    paths = [f".{path}" for path, _ in model.named_modules()]
    if names != ["all-linear"]:
        # peft is content if any one name matches, and a mistyped one would go untrained in silence.
        for name in names:
            if not any(path.endswith(f".{name}") for path in paths if path != "."):
                raise ShardwiseError(f"--lora-targets: the model has no module named {name!r}.")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_scale,
        lora_dropout=settings.lora_dropout,
        target_modules="all-linear" if names == ["all-linear"] else names,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft announces that it has set this for GPT-2.
        return peft.get_peft_model(model, config)
