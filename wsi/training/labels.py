"""Options shared by all trainers, and readers that pair images with their annotations."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import Field

from wsi import storage
from wsi.errors import UsageError
from wsi.io import cohort, tables
from wsi.io.annotations import annotation_files, class_names
from wsi.io.cohort import SlideInput
from wsi.models import Model
from wsi.parameters import Parameters
from wsi.pipeline.options import Paths, SlideOptions
from wsi.slides.readers import formats
from wsi.types import Array, Json

PHANTOMS = "phantoms"
MAX_LOADER_PROCESSES = 16
_COLUMNS = {
    **cohort.MANIFEST_COLUMNS,
    "labels": ("labels", "annotations", "geojson", "mask", "points"),
    "group": ("group",),
}
_LABEL_IMAGE_SUFFIXES = (".labels.png", ".labels.tif", ".labels.tiff")


class TrainOptions(SlideOptions):
    model: Paths = Field((), description="Models to build on, instead of the bundled ones.")


class ModelCardParameters(Parameters):
    credit: str = Field("", description="Attribution of the data, for the model card.")
    licence: str = Field(
        "As that of the training data.", description="Licence, for the model card."
    )
    limits: str = Field("", description="Further limitations, for the model card.")
    seed: int = Field(0, ge=0, description="Seed of all random number generators.")

    def build_card_fields(self, data_description: str, base_model: Model | None) -> Json:
        """Return the card's `training_data` and `licence`, including those of `base_model`."""
        data, licence = f"{data_description} {self.credit}", self.licence
        if base_model:
            data += f" Fine-tuned from: {base_model.card.training_data}"
            licence += f" The model it was fine-tuned from: {base_model.card.licence}"
        return {"training_data": data, "licence": licence}


class NetworkParameters(ModelCardParameters):
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Device to train on. auto selects a CUDA GPU if there is one."
    )
    loader_processes: int | None = Field(
        None,
        ge=0,
        description="Processes that augment crops: by default none on a CPU, and with a GPU "
        f"one for each other core, up to {MAX_LOADER_PROCESSES}. It does not affect results.",
    )


def check_source_count(name: str, values: Sequence[object], sources: Sequence[str]) -> None:
    """Raise `UsageError` unless the setting `name` has no `values`, or one for each source."""
    if values and len(values) != len(sources):
        raise UsageError(f"{name} has {len(values)} values, but LABELS has {len(sources)}")


def index_class_synonyms(synonym_groups: Iterable[Sequence[str]]) -> dict[str, int]:
    """Return the index of the group of each name in `synonym_groups`, by normalized name."""
    index_by_key: dict[str, int] = {}
    for index, synonyms in enumerate(synonym_groups):
        for name in synonyms:
            if index_by_key.setdefault(class_names.normalize_name(name), index) != index:
                raise UsageError(f"classes lists {name.strip()!r} in two classes")
    return index_by_key


def select_held_out_groups(groups: Sequence[str], fraction: float, seed: int) -> Array:
    """Return a mask of the items in about `fraction` of the distinct `groups`.

    Given two or more groups, at least one is held out and at least one is not.
    """
    names = list(dict.fromkeys(groups))
    count = np.clip(round(fraction * len(names)), 1, len(names) - 1)
    return np.isin(groups, np.random.default_rng(seed).permutation(names)[:count])


@dataclass(frozen=True)
class LabeledImage:
    entry: SlideInput
    labels: str | None
    """URL of the annotation file, if any."""
    group: str | None
    row: tables.Row

    def get_labels_file(self) -> str:
        if self.labels is None:
            raise self.row.create_error("no annotations: name a GeoJSON file in the labels column")
        return self.labels

    def get_point(self) -> tuple[float, float] | None:
        """Return the row's x and y, or None if both are empty."""
        x, y = self.row.parse_pixels("x"), self.row.parse_pixels("y")
        if x is None and y is None:
            return None
        if x is None or y is None:
            raise self.row.create_error("give both x and y, or neither")
        return x, y

    @property
    def image_key(self) -> tuple[str, str]:
        """The URL and scene that identify the image, since a file may hold several scenes."""
        return self.entry.url, self.entry.scene or ""


def is_study(source: str) -> bool:
    """Return whether `source` is an output directory, whose corrections serve as labels."""
    url = storage.resolve_location(source)
    return not url.lower().endswith(tables.SUFFIXES) and storage.path_exists(f"{url}/.wsi")


def read_labeled_images(
    sources: Sequence[str],
    default_mpp: float | None,
    extra_columns: Mapping[str, Sequence[str]] = {},
    *,
    require_labels: bool = True,
) -> Iterator[LabeledImage]:
    """Yield the rows of label tables, or the images of directories, in `sources`.

    An image in a directory is paired with the annotation file that has the same stem. Without
    one, it is an error if `require_labels` is true, and is otherwise skipped.
    """
    for url in map(storage.resolve_location, sources):
        if not url.lower().endswith(tables.SUFFIXES):
            yield from _pair_images_with_labels(url, default_mpp, require_labels)
            continue
        for row in tables.read_rows(url, {**_COLUMNS, **extra_columns}, ["image"]):
            entry = replace(cohort.parse_manifest_row(row, url), default_mpp=default_mpp)
            # Group names are local to a table; patient IDs are global.
            table_group = (
                row.get_text("group")
                and f"{storage.compute_digest(url)[:4]}-{row.get_text('group')}"
            )
            group = entry.patient or table_group or None
            yield LabeledImage(
                entry, cohort.resolve_linked_file(row, "labels", url) or entry.roi, group, row
            )


def _pair_images_with_labels(
    url: str, default_mpp: float | None, require_labels: bool
) -> Iterator[LabeledImage]:
    """Yield the labeled images at `url`: a directory, an image, or an annotation file."""
    directory = url if cohort.is_directory(url) else url.rpartition("/")[0]
    names = [name for name in storage.list_directory(directory) if not name.startswith(".")]
    has_images = False
    for name in names:
        if name.lower().endswith(formats.SUFFIXES) and not name.lower().endswith(
            _LABEL_IMAGE_SUFFIXES
        ):
            # An XML file may be scanner metadata, so it has the lowest priority.
            suffixes = sorted(
                (*annotation_files.SUFFIXES, *_LABEL_IMAGE_SUFFIXES), key=".xml".__eq__
            )
            candidates = (formats.get_slide_stem(name) + suffix for suffix in suffixes)
            files = [f"{directory}/{file}" for file in candidates if file in names]
            is_skipped = url == directory and not (files or require_labels)
            if url in (directory, f"{directory}/{name}", *files) and not is_skipped:
                if not files:
                    raise UsageError(
                        f"{directory}/{name} has no "
                        f"{formats.get_slide_stem(name)}.geojson beside it"
                    )
                has_images = True
                yield LabeledImage(
                    SlideInput(f"{directory}/{name}", default_mpp=default_mpp),
                    files[0],
                    None,
                    tables.Row(name, {}, {}),
                )
    if not has_images:
        raise UsageError(f"{url}: found no labelled images; pass a table or a directory")
