"""Locate, download and identify the files of a model in Hugging Face's format."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from wsi import storage
from wsi.analyses.embeddings.interface import Device, Network
from wsi.analyses.embeddings.presets import PRESETS, Preset
from wsi.engine import file_access
from wsi.errors import UsageError, format_missing_extra_message
from wsi.types import Json

PREFIX = "hf:"

_NAME_PATTERN = re.compile(r"([\w.-]+/[\w.-]+)(?:@([\w./-]+))?")
_CONFIG_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")
_SAFE_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")
_PICKLE_FILE = "pytorch_model.bin"
_REQUIRED_MODULES = ("huggingface_hub", "timm", "torch", "torchvision", "transformers")


@dataclass(frozen=True)
class HubEncoder:
    """A timm or transformers model. It holds no access token: the hub's client reads its own."""

    directory: Path
    file_names: tuple[str, ...]
    preset_name: str | None
    digest: str
    weight_bytes: int
    repository: str | None = None
    commit: str | None = None

    @classmethod
    def from_hub(cls, name: str, allow_pickle: bool) -> Self:
        """Download the model `name`, "hf:OWNER/NAME[@REVISION]", unless it is cached."""
        if not (match := _NAME_PATTERN.fullmatch(name.removeprefix(PREFIX))):
            raise UsageError(f"the encoder {name} is not hf:OWNER/NAME or hf:OWNER/NAME@REVISION")
        _prepare_libraries()
        repository, revision = match.groups()
        directory = _download_files(repository, revision, (*_CONFIG_FILES, *_SAFE_WEIGHT_FILES))
        if allow_pickle and not _list_files(directory, _SAFE_WEIGHT_FILES):
            _download_files(repository, directory.name, [_PICKLE_FILE])
        return cls.from_directory(directory, allow_pickle, repository)

    @classmethod
    def from_directory(
        cls, directory: Path, allow_pickle: bool, repository: str | None = None
    ) -> Self:
        """Describe the model in `directory`, which may be a cached snapshot of `repository`."""
        _prepare_libraries()
        label = f"{PREFIX}{repository}" if repository else directory
        if not (directory / "config.json").is_file():
            raise UsageError(f"{label} has no config.json, so it is no timm or transformers model")
        weight_names = _list_files(directory, _SAFE_WEIGHT_FILES)
        if not weight_names and not allow_pickle:
            raise UsageError(
                f"{label} has no model.safetensors; if you trust its publisher, pass "
                f"--allow-pickle to load {_PICKLE_FILE}"
            )
        if not (weight_names := weight_names or _list_files(directory, [_PICKLE_FILE])):
            raise UsageError(f"{label} has neither model.safetensors nor {_PICKLE_FILE}")
        file_names = (*_list_files(directory, _CONFIG_FILES), *weight_names)
        preset_name = _find_preset_name(directory)
        return cls(
            directory,
            file_names,
            preset_name,
            _compute_digest(directory, file_names, preset_name),
            sum((directory / name).stat().st_size for name in weight_names),
            repository,
            directory.name if repository else None,
        )

    @property
    def provenance(self) -> Json:
        if self.repository:
            return {"encoder": f"{PREFIX}{self.repository}", "encoder_revision": self.commit}
        return {"encoder": _get_model_name(self.directory)}

    def find_cuda_problem(self) -> str | None:
        import torch

        if torch.cuda.is_available():
            return None
        return "PyTorch finds no CUDA device; install a build that matches the NVIDIA driver"

    def load_network(self, device: Device) -> Network:
        _prepare_libraries()
        from wsi.analyses.embeddings import torch_networks

        directory = self.directory
        if self.repository and not all((directory / name).exists() for name in self.file_names):
            # This worker does not share the client's cache.
            directory = _download_files(self.repository, self.commit, self.file_names)
        if _compute_digest(directory, self.file_names, self.preset_name) != self.digest:
            raise ValueError(
                f"{directory} lacks or has changed the files that the run started with"
            )
        preset = PRESETS[self.preset_name] if self.preset_name else Preset()
        return torch_networks.load_network(directory, preset, device, use_half=device == "cuda")


def _prepare_libraries() -> None:
    """Raise `UsageError` if the extra is missing, and disable telemetry before it is imported."""
    if not all(map(find_spec, _REQUIRED_MODULES)):
        raise UsageError(format_missing_extra_message("a Hugging Face encoder", "hf"))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def _download_files(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Return the snapshot directory, which is named after its commit, with files of `patterns`."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:
        # The client reports a refused request as a cache miss, with the HTTP error as its cause.
        reason = storage.describe_error(error.__cause__ or error)
        raise UsageError(
            f"cannot download {PREFIX}{repository} ({reason}); check the "
            "name and the connection, and for a gated model request access and run hf auth login"
        ) from None


def _list_files(directory: Path, patterns: Sequence[str]) -> list[str]:
    return sorted(path.name for pattern in patterns for path in directory.glob(pattern))


def _get_model_name(directory: Path) -> str:
    """Return the name of `directory`, or that of its repository if it is a cached snapshot."""
    if directory.parent.name == "snapshots":
        return directory.parent.parent.name.rpartition("--")[2]
    return directory.name


def _find_preset_name(directory: Path) -> str | None:
    name = _get_model_name(directory).casefold()
    return name if name in PRESETS else None


def _compute_digest(directory: Path, file_names: Sequence[str], preset_name: str | None) -> str:
    """Return a digest of the files and the preset. A new commit of other files leaves it equal."""
    digests = [file_access.compute_file_digest(str(directory / name)) for name in file_names]
    return storage.compute_digest(repr([preset_name, *digests]))
