"""The state that all request handlers share: the open study or standalone slide."""

import threading
import time

from wsi import storage
from wsi.errors import SlideError, UsageError
from wsi.results.reader import Results, open_results
from wsi.results.slide import SlideResults
from wsi.slides.readers import formats
from wsi.slides.slide import Slide, open_slide
from wsi.study import migration, slide_registry
from wsi.study.records import FileLocation, ManifestRow, SlideRecord
from wsi.study.state import Study
from wsi.study.store import Store
from wsi.viewer.background_tasks import BackgroundTasks

# A check lists every document, which takes one request per page in a bucket.
_DOCUMENTS_PER_PAGE = 1000
_CHECK_INTERVAL_PER_PAGE_S = 0.25


class Workspace:
    """Cached results and open slide readers of the study or slide at `url`.

    `results` may be outdated; `refresh_results` checks the store for changes first.
    """

    def __init__(self, url: str, scene: str | None) -> None:
        self.storage_options, self.store = storage.get_storage_options(), Store(url)
        self.title = storage.redact_urls(storage.get_file_name(url))
        self.background_tasks = BackgroundTasks(
            self.store, lambda: self.results.study, self._expire_results
        )
        self._next_check_time = 0.0
        self._lock = threading.Lock()
        self.write_lock = threading.Lock()
        """Held from the validation of a correction until it is stored."""
        self._readers: dict[tuple[str, str | None, str], Slide] = {}
        self.is_study = not _is_slide(url)
        if self.is_study:
            self.results = _open_study(url)
        else:
            self._open_standalone_slide(url, scene)

    def _open_standalone_slide(self, url: str, scene: str | None) -> None:
        reader = open_slide(url, scene=scene)
        record = SlideRecord(
            name=reader.name, place=FileLocation.from_url(url, url), listings=[ManifestRow()]
        )
        self.results = Results(Study(self.store, {record.name: record}, {}, {}, {}))
        self._readers[record.name, record.version, record.place.source] = reader

    @property
    def version(self) -> str:
        return self.results.study.version

    def refresh_results(self) -> Results:
        """Return the results, reloaded if another reviewer or a run has changed the store.

        The interval between checks grows with the study, so that they do not delay every request.
        """
        with self._lock:
            if self.is_study and time.monotonic() >= self._next_check_time:
                study = self.results.study
                if study.has_changed():
                    self.results = Results(migration.load_study(self.store, study.collections))
                document_count = sum(len(item.versions) for item in study.collections.values())
                interval_s = document_count // _DOCUMENTS_PER_PAGE * _CHECK_INTERVAL_PER_PAGE_S
                self._next_check_time = time.monotonic() + interval_s
            return self.results

    def _expire_results(self) -> None:
        """Make the next `refresh_results` check the store, which this viewer has changed."""
        with self._lock:
            self._next_check_time = 0

    def get_slide_results(self, name: str) -> SlideResults:
        if name not in self.results.slides:
            raise UsageError(f"the study has no slide {name!r}")
        return self.results.slides[name]

    def open_reader(self, name: str, *, verify: bool = False) -> Slide:
        """Open the slide `name`. Raise `SlideError` if its file is unreadable or has changed.

        With `verify`, the file of a reader that is already open is checked again.
        """
        slide = self.get_slide_results(name)
        key = name, slide.slide_record.version, slide.slide_record.place.source
        if key not in self._readers or (verify and self.is_study):
            _verify_slide_file(slide)
            self._readers.setdefault(key, slide.slide)
        return self._readers[key]

    def reload_results(self) -> Results:
        """Return the results after checking the store, regardless of the check interval."""
        self._expire_results()
        return self.refresh_results()

    def close(self) -> None:
        self.background_tasks.close()


def _open_study(url: str) -> Results:
    try:
        return open_results(url)
    except UsageError as error:
        if storage.path_exists(Store(url).get_state_url()):
            raise
        raise UsageError(
            f"{error}. To annotate a directory of slides, run: wsi view RESULTS --slides {url}"
        ) from None


def _verify_slide_file(slide: SlideResults) -> None:
    """Raise `SlideError`, with a remedy, if the file of `slide` is missing or has changed."""
    with formats.convert_read_errors(slide.slide_record.place.source):
        source = slide.find_source_url()
        is_missing = not storage.path_exists(source)
    if is_missing:
        raise SlideError(
            f"{source} does not exist. Move the file back, or run the analysis again with "
            "its new path; its corrections are kept."
        )
    if slide_registry.has_changed(source, slide.slide_record):
        raise SlideError(
            f"{source} has changed since it was analysed. Restore it, or run the analysis again."
        )


def _is_slide(url: str) -> bool:
    """Return whether `url` is a slide, not a study. OME-Zarr and DICOM slides are directories."""
    if storage.is_http(url):
        return True
    with formats.convert_read_errors(url):
        if storage.get_file_info(url)["type"] != "directory":
            return True
        names = storage.list_directory(url)
    return ".wsi" not in names and any(
        name.lower().endswith((".dcm", ".zattrs", "zarr.json")) for name in names
    )
