"""Expansion of files, directories, globs and manifests to a list of slides."""

import os
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import pandas as pd

from wsi import storage
from wsi.errors import SlideError, UsageError
from wsi.io import tables
from wsi.io.edits import Edits
from wsi.io.slide_discovery import select_slides
from wsi.io.sources import Source, is_source_name
from wsi.slides.readers import dicom, formats
from wsi.slides.slide import Slide, check_mpp, load_slide

MANIFEST_COLUMNS = {
    "image": (
        "image",
        "path",
        "slide",
        "file",
        "filename",
        "file_name",
        "image_path",
        "slide_path",
    ),
    "mpp": ("mpp",),
    "patient": ("patient", "patient_id", "patientid"),
    **{
        name: (name,)
        for name in ("scene", "roi", "tma_map", "tma_sheet", "tma_orientation", "cores")
    },
}


@dataclass(frozen=True)
class SlideInput:
    """One slide of a cohort, with the settings that the user specified for it."""

    url: str = field(repr=False)
    name: str = ""
    mpp: float | None = None
    default_mpp: float | None = None
    scene: str | None = None
    patient: str | None = None
    """The patient ID; an empty string if its manifest cell is blank."""
    roi: str | None = field(default=None, repr=False)
    """The URL of the region file. With `roi_source`, it is that of the reference."""
    roi_source: str | None = None
    """The value of `roi` if it is not a path, such as ``result:compartments``."""
    tma_map: str | None = field(default=None, repr=False)
    tma_sheet: str | None = None
    tma_orientation: str | None = None
    cores: str | None = field(default=None, repr=False)
    metadata: dict[str, str] = field(default_factory=dict)
    edits: Edits = field(default_factory=dict, repr=False)
    manifests: tuple[str, ...] = field(default=(), repr=False, compare=False)
    reference_cell: str | None = field(default=None, repr=False, compare=False)
    """The text of the `reference` column. Unlike its copy in `metadata`, it is not redacted."""
    reference: SlideInput | None = field(default=None, repr=False)
    """The slide that `reference_cell` names. Only `wsi register` resolves it."""
    sources: dict[str, Source] = field(default_factory=dict, repr=False)
    """The inputs that come from the study, by option name, such as "roi"."""

    def open_slide(self) -> Slide:
        return load_slide(
            storage.resolve_location(self.url), self.scene, self.mpp, self.default_mpp
        )

    @property
    def stem(self) -> str:
        return formats.get_slide_stem(self.url) + (f"-{self.scene}" if self.scene else "")

    @property
    def auxiliary_files(self) -> dict[str, str]:
        """The URLs of the other input files on which the slide's results depend."""
        urls = {"roi": self.roi, "tma_map": self.tma_map, "cores": self.cores}
        return {name: url for name, url in urls.items() if url}

    @property
    def dependencies(self) -> dict[str, str]:
        """The digests of the other results on which the slide's result depends."""
        return {k: v for source in self.sources.values() for k, v in source.dependencies.items()}

    @property
    def source_problem(self) -> str | None:
        """The reason why one of `sources` is unusable, or None."""
        return next((source.problem for source in self.sources.values() if source.problem), None)

    def check_sources(self) -> None:
        """Raise `SlideError` if one of `sources` is unusable."""
        if problem := self.source_problem:
            raise SlideError(f"{self.url}: {problem}")

    @property
    def tma_settings(self) -> dict[str, str | None]:
        return {"tma_sheet": self.tma_sheet, "tma_orientation": self.tma_orientation}

    def remove_tma_settings(self) -> SlideInput:
        return replace(self, tma_map=None, tma_sheet=None, tma_orientation=None, cores=None)


def find_slides(inputs: Any) -> list[SlideInput]:
    """Return one entry per slide in `inputs`, in input order.

    A missing file is included, so that it fails later with its own error.
    """
    return expand_scenes(list_files(inputs))


def list_files(inputs: Any) -> list[SlideInput]:
    """Return the entries that `inputs` name, without opening slides to find their scenes."""
    is_single_input = isinstance(inputs, str | os.PathLike | Slide | pd.DataFrame)
    return _merge_duplicates(
        entry for item in ([inputs] if is_single_input else inputs) for entry in _parse_input(item)
    )


def expand_scenes(
    entries: Sequence[SlideInput], skipped_urls: Container[str] = ()
) -> list[SlideInput]:
    """Replace each of `entries` by its scenes, except for the files at `skipped_urls`."""
    selected_entries = [entry for entry in entries if entry.url not in skipped_urls]
    expansions = iter(storage.map_concurrently(_list_scenes, selected_entries))
    return _merge_duplicates(
        chain.from_iterable([e] if e.url in skipped_urls else next(expansions) for e in entries)
    )


def _merge_duplicates(listed_entries: Iterable[SlideInput]) -> list[SlideInput]:
    entries: dict[tuple[str, str | None], SlideInput] = {}
    for entry in listed_entries:
        first_entry = entries.setdefault(
            key := (storage.compute_url_digest(entry.url), entry.scene), entry
        )
        if first_entry is entry:
            continue
        # URLs that differ only in their signature refer to the same slide.
        if first_entry != replace(entry, url=first_entry.url):
            raise UsageError(f"{entry.url} is listed twice with different details; keep one")
        entries[key] = replace(
            first_entry, manifests=tuple(dict.fromkeys(first_entry.manifests + entry.manifests))
        )
    if not entries:
        raise UsageError("no input was given")
    return list(entries.values())


def _parse_input(item: Any) -> list[SlideInput]:
    """Return the entries of one input: a path, URL, Slide or DataFrame."""
    if isinstance(item, Slide):
        mpp = None if item.mpp_source == "file" else item.mpp
        return [SlideInput(item.url, mpp=mpp, scene=item.scene)]
    if isinstance(item, pd.DataFrame):
        return _parse_dataframe(item)
    if not isinstance(item, str | os.PathLike):
        raise UsageError(f"a {type(item).__name__} is not a path, slide, manifest or image")
    url = storage.resolve_location(item)
    if not (entries := list(_expand_url(url))):
        raise UsageError(f"{url}: no slides found there; check the path")
    return entries


def _parse_dataframe(table: pd.DataFrame) -> list[SlideInput]:
    """Return the entries of the manifest `table`, with paths relative to the working directory."""
    grid = tables.convert_to_grid(table)
    rows = tables.read_rows("the DataFrame", MANIFEST_COLUMNS, ["image"], grid)
    return [parse_manifest_row(row, storage.resolve_location("manifest")) for row in rows]


def _list_scenes(entry: SlideInput) -> list[SlideInput]:
    """Return one entry per scene of `entry`, or `entry` itself if its file is unreadable."""
    with suppress(SlideError):
        if not entry.scene and (scenes := formats.list_scene_names(entry.url)):
            return [replace(entry, scene=scene) for scene in scenes]
    return [entry]


def _expand_url(url: str) -> Iterator[SlideInput]:
    """Yield the entries of `url`, which is a glob, manifest, directory or slide."""
    name = storage.get_file_name(url).lower()
    if re.search(r"[*?[]", url) and not storage.is_http(url) and not storage.path_exists(url):
        yield from map(SlideInput, select_slides(storage.expand_glob(url)))
    elif name.endswith(tables.SUFFIXES):
        rows = tables.read_rows(url, MANIFEST_COLUMNS, ["image"])
        yield from (replace(parse_manifest_row(row, url), manifests=(url,)) for row in rows)
    elif dicom.is_index(url) and storage.path_exists(url):
        yield from map(SlideInput, select_slides({url: "file"}))
    elif name.endswith(formats.SUFFIXES) or storage.is_http(url) or not is_directory(url):
        yield SlideInput(url)
    else:
        types = {
            f"{url}/{name}": info["type"] for name, info in storage.list_directory(url).items()
        }
        yield from map(SlideInput, select_slides(types))


def is_directory(url: str) -> bool:
    return storage.path_exists(url) and storage.get_file_info(url)["type"] == "directory"


def resolve_linked_file(row: tables.Row, column: str, table_url: str) -> str | None:
    """Resolve the path in `column` of `row` relative to `table_url`."""
    value = row.get_text(column)
    return resolve_manifest_path(value, table_url) if value else None


def resolve_manifest_path(value: str, table_url: str) -> str:
    """Resolve the path or URL `value` relative to `table_url`. Backslashes are accepted."""
    # In a URL, a backslash may be part of a password or a signature.
    location = value if "://" in value.removeprefix("file://") else value.replace("\\", "/")
    return storage.resolve_location(location, table_url)


def parse_manifest_row(row: tables.Row, manifest_url: str) -> SlideInput:
    """Return the entry for `row` of the manifest at `manifest_url`."""
    row.require_text("image")
    mpp = row.parse_number("mpp")
    roi_source = row.get_text("roi") if is_source_name(row.get_text("roi")) else None
    reference_cells = (
        text
        for heading, text in row.metadata.items()
        if heading.casefold() == "reference" and not tables.is_blank(text)
    )
    return SlideInput(
        resolve_linked_file(row, "image", manifest_url) or "",
        mpp=None if mpp is None else check_mpp(mpp, row.create_error),
        scene=row.get_text("scene"),
        patient=row.get_text("patient") or ("" if "patient" in row.values else None),
        roi=None if roi_source else resolve_linked_file(row, "roi", manifest_url),
        roi_source=roi_source,
        tma_map=resolve_linked_file(row, "tma_map", manifest_url),
        tma_sheet=row.get_text("tma_sheet"),
        tma_orientation=row.get_text("tma_orientation"),
        cores=resolve_linked_file(row, "cores", manifest_url),
        metadata={name: storage.redact_urls(value) for name, value in row.metadata.items()},
        reference_cell=next(reference_cells, None),
    )
