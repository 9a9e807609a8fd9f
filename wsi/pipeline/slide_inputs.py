"""Conversion of the inputs and options of an API call to a list of slide entries."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from wsi import storage
from wsi.io import cohort, cores, tables
from wsi.io.attachments import attach_files
from wsi.io.cohort import SlideInput
from wsi.pipeline import in_memory_inputs
from wsi.pipeline.options import SlideOptions, TmaOptions
from wsi.pipeline.sources.region_option import RegionOption
from wsi.slides.slide import Slide
from wsi.study.store import Store
from wsi.types import Inputs, Json


@contextmanager
def open_input_directory(store: Store, *, is_dry_run: bool) -> Iterator[str]:
    """Yield the directory for in-memory images and regions, which is temporary in a dry run."""
    with tempfile.TemporaryDirectory() if is_dry_run else nullcontext() as directory:
        yield directory or store.get_state_url("inputs")


def list_input_files(inputs: Inputs, directory: str) -> list[SlideInput]:
    """Return an entry for each file in `inputs`, after saving in-memory images in `directory`."""
    return cohort.list_files(in_memory_inputs.save_images(inputs, directory))


def apply_options(
    entries: Sequence[SlideInput], options: SlideOptions, region_option: RegionOption
) -> list[SlideInput]:
    """Return `entries` with the files and settings from `options`."""
    entries = [replace(entry, default_mpp=options.mpp) for entry in entries]
    entries = region_option.assign_regions(entries)
    if isinstance(options, TmaOptions):
        entries = _apply_tma_options(entries, options)
    else:
        entries = [entry.remove_tma_settings() for entry in entries]
    return list(map(_bind_credentials, entries))


def _bind_credentials(entry: SlideInput) -> SlideInput:
    """Bind credentials to the URLs of `entry`, which may derive from a directory's URL."""
    urls = {"url": entry.url, **entry.auxiliary_files}
    changes: Json = {name: storage.bind_credentials(url) for name, url in urls.items()}
    return replace(entry, **changes)


def merge_storage_options(inputs: Inputs, call_options: Json | None) -> Json:
    """Return `call_options`, extended by the storage options of each open Slide in `inputs`."""
    options = storage.get_storage_options() if call_options is None else call_options
    for slide in inputs if isinstance(inputs, list | tuple) else [inputs]:
        if isinstance(slide, Slide) and slide.storage_options and not storage.is_local(slide.url):
            with storage.use_storage_options(slide.storage_options):
                options = options | {slide.url: storage.get_url_options(slide.url)}
    return options


def _apply_tma_options(entries: list[SlideInput], options: TmaOptions) -> list[SlideInput]:
    """Set the TMA files and settings from `options` on the `entries` that have none."""
    entries = attach_files(entries, "tma_map", options.tma_map, tables.SUFFIXES)
    return [
        replace(
            entry,
            tma_sheet=entry.tma_sheet or options.tma_sheet,
            tma_orientation=entry.tma_orientation or options.tma_orientation,
        )
        for entry in attach_files(entries, "cores", options.cores, cores.SUFFIXES)
    ]
