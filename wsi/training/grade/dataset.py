"""Assembly of the training dataset from the window features of labeled specimens."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pandas as pd

from wsi import storage
from wsi.analyses.grade.job import compute_specimen_digest
from wsi.errors import SlideError, UsageError
from wsi.grading import features, windows
from wsi.grading.specimen import Specimen
from wsi.io import parquet
from wsi.io.cohort import SlideInput
from wsi.pipeline.corrections.submission import normalize_core_name
from wsi.pipeline.launch import launch_job
from wsi.pipeline.options import RunOptions
from wsi.pipeline.shards import Shard
from wsi.storage.digests import compute_boundary_digest
from wsi.study.migration import load_study
from wsi.study.store import Store
from wsi.training.grade.feature_job import FeatureJob
from wsi.training.grade.fitting import WindowDataset
from wsi.training.grade.labels import Grade, Label, format_grade, parse_grade
from wsi.types import Array, Json

_METADATA_COLUMNS = ["row", "col", "tissue_fraction", "variant", *features.QUALITY_METRICS]
_STEP_MM = windows.WINDOW_PX / 2 * FeatureJob.mpp / 1000
_log = logging.getLogger("wsi")


@dataclass(frozen=True)
class LabeledWindows:
    windows: WindowDataset
    window_metadata: pd.DataFrame
    """One row per window: its grid position and quality metrics."""
    specimens: pd.DataFrame

    def split_original_windows(self) -> list[Array]:
        """Return the indices of the unaugmented windows of each of `specimens`."""
        original = np.flatnonzero(self.windows.is_original)
        return np.split(original, np.flatnonzero(np.diff(self.windows.specimen[original])) + 1)

    def to_specimens(self, probabilities: Array) -> list[Specimen]:
        """Group and smooth `probabilities` as grading does, in the order of `specimens`."""
        row, col, tissue = (
            self.window_metadata[name].to_numpy() for name in ("row", "col", "tissue_fraction")
        )
        return [
            Specimen.from_windows(
                probabilities[indices], tissue[indices] * _STEP_MM**2, row[indices], col[indices]
            )
            for indices in self.split_original_windows()
        ]


def extract_features(
    job: FeatureJob,
    labels: Sequence[Label],
    weights: Array,
    names: list[str],
    cache_directory: str,
    options: RunOptions,
) -> LabeledWindows:
    """Compute the window features `names` of `labels`, reusing those in `cache_directory`."""
    entries = _collect_entries(labels)
    run_options = options.model_copy(update={"no_report": True, "compute": True})
    study = load_study(Store(f"{storage.resolve_location(cache_directory)}/{job.digest}"))
    shard = Shard(frozenset(entry.url for entry in entries))
    results = launch_job(job, entries, study, run_options, shard)
    if results.failed:
        raise SlideError(
            f"{len(results.failed)} labelled slides failed, so nothing "
            f"was trained: {next(iter(results.failed.values()))}"
        )
    slides = {
        _get_image_key(entry): record.slide
        for entry, record in zip(entries, results.attempted, strict=True)
    }

    # Consecutive labels of a TMA refer to the same slide.
    @lru_cache(1)
    def read_cached_features(slide: str, url: str) -> tuple[pd.DataFrame, str]:
        table = parquet.read_table(results[slide].get_url("features.parquet"))
        return table, compute_boundary_digest(url)

    rows: list[Json] = []
    metadata_frames, values = [], []
    for label, weight in zip(labels, weights, strict=True):
        slide = slides[_get_image_key(label.item.entry)]
        table, content_digest = read_cached_features(slide, label.item.entry.url)
        for window_table, grade in _iterate_specimens(label, table):
            rows.append(
                _build_specimen_row(label, slide, content_digest, window_table, grade)
                | {"weight": weight}
            )
            metadata_frames.append(window_table[_METADATA_COLUMNS])
            values.append(window_table[names].to_numpy(np.float32))
    if not rows:
        raise UsageError("no labelled specimen has enough tissue for a window of 128 µm")
    specimens, window_metadata = pd.DataFrame(rows), pd.concat(metadata_frames, ignore_index=True)
    if (is_duplicate := specimens.duplicated(["slide", "core", "region"])).any():
        raise UsageError(
            f"{specimens['image'][is_duplicate].iloc[0]} has two labels for one specimen; keep one"
        )
    specimen = np.repeat(np.arange(len(rows)), list(map(len, metadata_frames)))
    data = WindowDataset(
        np.array(names),
        np.concatenate(values),
        specimen,
        is_original=(window_metadata["variant"] == 0).to_numpy(),
        **{
            n: specimens[n].to_numpy()[specimen]
            for n in ("group", "primary", "secondary", "weight")
        },
    )
    return LabeledWindows(data, window_metadata, specimens)


def _get_image_key(entry: SlideInput) -> tuple[str, str | None]:
    return entry.url, entry.scene


def _build_specimen_row(
    label: Label, slide: str, content_digest: str, window_table: pd.DataFrame, grade: Grade
) -> Json:
    item = label.item
    first_values = (window_table[name].iloc[0] for name in ("core", "region", "patient"))
    core, region, patient = (None if pd.isna(value) else value for value in first_values)
    return {
        "slide": slide,
        "image": storage.redact_urls(item.entry.url),
        "core": core,
        "region": region,
        "group": item.group or patient or f"{slide} {core or ''}".strip(),
        "laboratory": item.row.get_text("laboratory") or "",
        "label": format_grade(*grade),
        "primary": grade[0],
        "secondary": grade[1],
        "digest": compute_specimen_digest(content_digest, core),
    }


def _collect_entries(labels: Sequence[Label]) -> list[SlideInput]:
    entries: dict[tuple[str, str | None], SlideInput] = {}
    for item in (label.item for label in labels):
        entry = replace(item.entry, patient=None, metadata={}, roi=item.labels)
        if entries.setdefault(_get_image_key(entry), entry) != entry:
            raise item.row.create_error(
                "this image has another mpp, region file or map in an earlier row"
            )
    return list(entries.values())


def _iterate_specimens(label: Label, table: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, Grade]]:
    row, grade = label.item.row, label.grade
    if core := row.get_text("core"):
        try:
            core = normalize_core_name(core)
        except UsageError as error:
            raise row.create_error(str(error)) from None
        if len(table) and table["core"].isna().all():
            raise row.create_error(
                "a core is named, but the slide was not detected as a TMA; pass --layout tma"
            )
        table = table[table["core"] == core]
    elif grade and table["core"].nunique() > 1:
        raise row.create_error(
            "the slide is a TMA; name the core that the label is for, or pass --layout single"
        )
    if region := row.get_text("region"):
        table = table[table["region"] == region]
    if not (table["variant"] == 0).any():
        _log.warning("%s: skipped: too little tissue, or no such core", row.location)
    elif grade:
        yield table, grade
    else:
        for (name, _), window_table in table.groupby(["region", "core"], dropna=False):
            if region_grade := parse_grade(str(name)):
                yield window_table, region_grade
            else:
                _log.warning(
                    "%s: skipped regions of class %r, which is not a grade", row.location, name
                )
