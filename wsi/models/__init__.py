"""Model files: zip archives of a JSON card and NumPy arrays, read without unpickling."""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import resources
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict

from wsi import storage
from wsi.errors import UsageError
from wsi.types import Array, Json, Location

FORMAT_VERSION = 1
Stage = Literal[
    "nuclei", "colors", "angiogenesis", "vessels", "grade", "compartments", "encoder", "stains"
]
# Bundled models that are selected by name, as in --model nuclei-permissive.
NAMED_MODELS = ("nuclei-large", "nuclei-permissive")

_MAX_BYTES = 2**28
# The arrays that a model needs, for the stages that have no bundled model to compare it with.
_UNBUNDLED_ARRAY_NAMES = {
    "compartments": {"network/onnx", "network/digest"}
    | {f"classifier/{name}" for name in ("weights", "intercepts", "mean", "whitening")}
}


class Card(BaseModel):
    """The metadata of a model: its stage, training data, licence, scores and settings."""

    model_config = ConfigDict(defer_build=True)

    format_version: int = FORMAT_VERSION
    stage: Stage
    method: str
    mpp: float
    training_data: str
    licence: str
    limits: str
    scores: Json = {}
    settings: Json = {}


@dataclass(frozen=True)
class Model:
    """A card and named arrays. `digest` identifies the file that they were read from."""

    card: Card
    arrays: Mapping[str, Array] = field(repr=False)
    digest: str = ""

    def __hash__(self) -> int:
        return hash(self.digest or id(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and hash(self) == hash(other)

    def get_array_group(self, prefix: str) -> dict[str, Array]:
        """Return the arrays named ``prefix/NAME``, by NAME."""
        start = f"{prefix}/"
        return {n.removeprefix(start): a for n, a in self.arrays.items() if n.startswith(start)}

    def drop_array_groups(self, *prefixes: str) -> Model:
        """Return a copy without the arrays named ``PREFIX/NAME`` for any of `prefixes`."""
        starts = tuple(f"{prefix}/" for prefix in prefixes)
        arrays = {name: a for name, a in self.arrays.items() if not name.startswith(starts)}
        return replace(self, arrays=arrays)

    def extract_submodel(self, prefix: str) -> Model:
        """Return the array group `prefix`, which includes its own `digest`, as a model."""
        arrays = self.get_array_group(prefix)
        return Model(self.card, arrays, str(arrays["digest"]))

    def to_bytes(self) -> bytes:
        """Serialize the model deterministically: the zip members have a constant timestamp."""
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            archive.writestr(zipfile.ZipInfo("card.json"), self.card.model_dump_json(indent=1))
            for name, values in self.arrays.items():
                member = io.BytesIO()
                np.save(member, values, allow_pickle=False)
                archive.writestr(
                    zipfile.ZipInfo(f"{name}.npy"), member.getvalue(), zipfile.ZIP_DEFLATED
                )
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Model:
        """Parse and validate the `content` of a model file."""
        archive = zipfile.ZipFile(io.BytesIO(content))
        if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
            raise ValueError("its uncompressed size is over 256 MB")
        card = json.loads(archive.read("card.json"))
        if card["format_version"] > FORMAT_VERSION:
            raise ValueError("it was written by a newer wsi; upgrade")
        arrays = {
            name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)))
            for name in archive.namelist()
            if name.endswith(".npy")
        }
        for name, values in arrays.items():
            if values.dtype.kind in "fc" and not np.isfinite(values).all():
                raise ValueError(f"its {name} holds NaN or infinity")
        return cls(Card.model_validate(card), arrays, storage.compute_digest(content))


def prefix_arrays(prefix: str, arrays: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """Return `arrays` with ``prefix/`` prepended to each name."""
    return {f"{prefix}/{name}": np.asarray(values) for name, values in arrays.items()}


def create_network_arrays(graph: bytes, weights: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays of a network: the ONNX `graph`, its layers, and `weights` as float16."""
    from wsi.models.winograd.from_onnx import extract_layer_arrays

    compact = {name: w.astype(np.float16) if w.ndim > 1 else w for name, w in weights.items()}
    groups = prefix_arrays("layers", extract_layer_arrays(graph)) | prefix_arrays(
        "weights", compact
    )
    return {"onnx": np.frombuffer(graph, np.uint8), **groups}


@cache
def load_bundled_model(stage: Stage) -> Model:
    """Load the default model of `stage` from the package."""
    return Model.from_bytes(resources.files(__name__).joinpath(f"{stage}.model").read_bytes())


def resolve_model_url(location: Location) -> str:
    """Return the URL of `location`, which is a path, a URL or one of `NAMED_MODELS`."""
    if location in NAMED_MODELS:
        location = str(resources.files(__name__).joinpath(f"{location}.model"))
    return storage.resolve_location(location)


def load_model(location: Location) -> Model:
    """Read a model file, for example to inspect its card.

    Parameters
    ----------
    location : path or URL
        A file written by `train`, or a bundled model: ``"nuclei-large"`` or
        ``"nuclei-permissive"``.

    Returns
    -------
    Model

    Examples
    --------
    >>> wsi.load_model("my.model").card.stage
    'colors'
    """
    url = resolve_model_url(location)
    try:
        return Model.from_bytes(storage.read_file(url, _MAX_BYTES))
    except Exception as error:
        raise UsageError(
            f"{storage.redact_urls(url)} is not a usable model ({storage.describe_error(error)}); "
            "give a file written by wsi train"
        ) from None


def is_bundled(model: Model) -> bool:
    """Return whether `model` is the default of its stage."""
    stage = model.card.stage
    return stage not in _UNBUNDLED_ARRAY_NAMES and model == load_bundled_model(stage)


def _get_required_array_names(stage: Stage) -> set[str]:
    """Return the array names of a model of `stage`, except for groups that wsi 0.1.0 lacked."""
    optional = "layers/", "weights/", "network/", "novelty/"
    return _UNBUNDLED_ARRAY_NAMES.get(stage) or {
        name for name in load_bundled_model(stage).arrays if not name.startswith(optional)
    }


def load_user_models(stages: Sequence[Stage], files: Sequence[Location]) -> dict[Stage, Model]:
    """Load `files` by stage. Each must be a complete model of a different one of `stages`."""
    user_models: dict[Stage, Model] = {}
    for file in files:
        model = load_model(file)
        stage = model.card.stage
        if stage not in stages or stage in user_models:
            problem = "two were given" if stage in user_models else "this analysis uses none"
            raise UsageError(f"{storage.redact_urls(str(file))} is a {stage} model, but {problem}")
        if missing_names := _get_required_array_names(stage) - model.arrays.keys():
            raise UsageError(
                f"{storage.redact_urls(str(file))} lacks its {min(missing_names)}; train it again"
            )
        user_models[stage] = model
    return user_models


def select_models(stages: Sequence[Stage], files: Sequence[Location]) -> dict[Stage, Model]:
    """Return a model for each of `stages`: the one among `files`, or else the bundled default."""
    user_models = load_user_models(stages, files)
    for name in (_UNBUNDLED_ARRAY_NAMES.keys() & stages) - user_models.keys():
        raise UsageError(
            f"{name} needs --model, since no model would suit every organ and stain; "
            f"annotate a few slides and run wsi train {name}"
        )
    return {stage: user_models.get(stage) or load_bundled_model(stage) for stage in stages}
