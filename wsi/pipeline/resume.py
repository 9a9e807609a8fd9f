"""Determine which stored results are reusable, and queue an attempt for each other slide."""

import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import wsi
from wsi import storage
from wsi.errors import WsiError
from wsi.io.cohort import SlideInput
from wsi.pipeline import microarray
from wsi.pipeline.job import Job
from wsi.pipeline.options import RunOptions
from wsi.pipeline.workload import PendingSlide, fingerprint_inputs
from wsi.report import PAGE_FILE_TEMPLATES
from wsi.slides.slide import describe_mpp_conflict
from wsi.study.output_directory import OutputDirectory, list_slide_directories
from wsi.study.records import Record, SlideRecord, StoredFile
from wsi.study.state import Study
from wsi.study.store import get_document_name
from wsi.types import Json

# A page of a recursive listing has 1,000 objects, which are those of at least this many slides.
_SLIDES_PER_LISTING_PAGE = 10
_log = logging.getLogger("wsi")


@dataclass
class ResumePlanner:
    """Decides which slides of a call must be analyzed, and records an attempt for each."""

    study: Study
    job: Job
    options: RunOptions
    read_errors: Mapping[str, WsiError] = field(default_factory=dict)
    """The error of each slide whose file is unreadable, by name."""

    def __post_init__(self) -> None:
        self._name = self.job.analysis.name
        self._page_file_names = {name.format(self._name) for name in PAGE_FILE_TEMPLATES}
        self._upstream_files: dict[str, dict[str, StoredFile]] = defaultdict(dict)
        for record in self.study.records:
            if record.analysis != self._name:
                self._upstream_files[record.slide] |= record.files
        self._entries_by_slide: dict[str, dict[str, Json]] = {}
        self._results_by_slide: dict[str, list[Record]] = defaultdict(list)
        for record in self.study.finished_records.values():
            self._results_by_slide[record.slide].append(record)

    def queue_new_slides(self, entries: Iterable[SlideInput]) -> None:
        """Queue the new `entries` of other shards, so that work that never starts is reported."""
        known_keys = self.study.finished_records.keys() | self.study.attempts.keys()
        storage.map_concurrently(
            lambda entry: self.study.store.save_record(
                self._create_attempt(entry), overwrite=False
            ),
            (entry for entry in entries if (entry.name, self._name) not in known_keys),
        )

    def queue_pending_slides(self, entries: Sequence[SlideInput]) -> list[PendingSlide]:
        """Return the pending slides among the registered `entries`."""
        store = self.study.store
        result_count = sum((e.name, self._name) in self.study.finished_records for e in entries)
        is_large_fraction = result_count * _SLIDES_PER_LISTING_PAGE > len(self.study.registry)
        if is_large_fraction and not storage.is_local(store.url) and not self.study.is_excluded:
            self._entries_by_slide = list_slide_directories(store)
        edited_entries = map(self._add_edits, entries)
        pending = list(filter(None, storage.map_concurrently(self._queue_if_stale, edited_entries)))
        if reused_count := len(entries) - len(pending):
            _log.info(
                "%s: %d of %d slides were done already", self._name, reused_count, len(entries)
            )
        return pending

    def _add_edits(self, entry: SlideInput) -> SlideInput:
        edits = self.study.correction_log.get_active_edits(
            self.study.registry[entry.name], self.job.analysis.edits
        )
        return replace(entry, edits={**entry.edits, **edits})

    def _create_attempt(self, entry: SlideInput) -> Record:
        return Record(
            slide=entry.name,
            analysis=self._name,
            declared=bool(self.job.analysis.job),
            package_version=wsi.__version__,
            revision=self.job.analysis.revision,
            recipe=self.job.recipe,
            default_keys=self.job.recipe_record.default_keys,
            file_stamp=self.study.registry[entry.name].stamp,
            patients=microarray.list_map_patients(entry, self.job.p),
            uses=entry.dependencies,
            queued=time.time(),
        )

    def _queue_if_stale(self, entry: SlideInput) -> PendingSlide | None:
        """Return the pending work for `entry`, or None if its stored result is complete."""
        slide, store = self.study.registry[entry.name], self.study.store
        result = self.study.finished_records.get((entry.name, self._name))
        previous_attempt = self.study.attempts.get((entry.name, self._name))
        rerun_key = self._get_rerun_key(slide, result, previous_attempt)
        storage.remove_stale_files(f"{store.url}/{entry.name}")
        record = self._validate_result(entry, result) if result and not rerun_key else None
        if record and previous_attempt:
            store.remove_document("attempts", get_document_name(record))
            store.remove_parts(record)
        if record and (record.has_page or self.options.no_report or entry.name in self.read_errors):
            return None
        if record:
            entry = replace(entry, default_mpp=entry.default_mpp or record.inputs.get("mpp"))
        else:
            is_correction = bool(
                result and not rerun_key and self._is_only_corrected(entry, result)
            )
            attempt = self._create_attempt(entry).with_changes(
                replaces=result and result.finished, rerun=rerun_key, corrects=is_correction
            )
            record = store.save_record(attempt)
        upstream_files = self._upstream_files[entry.name]
        return PendingSlide(
            entry.name, slide.place.source, entry, slide.version, record, upstream_files
        )

    def _get_rerun_key(
        self, slide: SlideRecord, result: Record | None, attempt: Record | None
    ) -> str | None:
        """Return a key for new parts if no earlier work may be reused, or else None."""
        if self.options.overwrite and self.job.user_code:
            # The files and modules that user code reads cannot all be detected.
            return uuid.uuid4().hex
        is_resumed = attempt and attempt.supersedes(result)
        if attempt and attempt.rerun and is_resumed and attempt.recipe == self.job.recipe:
            return attempt.rerun
        is_unverified = (
            result and slide.name not in self.read_errors and not slide.can_verify_result(result)
        )
        return uuid.uuid4().hex if self.options.overwrite and is_unverified else None

    def _has_current_method(self, result: Record) -> bool:
        return (result.revision, result.recipe) == (self.job.analysis.revision, self.job.recipe)

    def _validate_result(self, entry: SlideInput, result: Record) -> Record | None:
        """Return `result` if it is reusable, with `has_page` cleared if its page is missing."""
        if result.recipe_record.find_conflicting_keys(self.job.recipe_record):
            return None
        read_error = self.read_errors.get(entry.name)
        if read_error and not self._has_current_method(result):
            _log.warning("%s; its finished results are kept", read_error)
            return result
        reason = self._describe_change(entry, result)
        files = {} if reason else self._verify_files(result)
        if not reason and (
            invalid_files := result.files.keys() - files.keys() - self._page_file_names
        ):
            reason = f"its {min(invalid_files)} is missing or changed"
        if reason:
            _log.warning("%s: %s, so it is analysed again", result.slide, reason)
            return None
        if read_error:
            _log.warning("%s; its finished results are kept", read_error)
        if result.measures.get("mpp_source") == "file":
            for warning in describe_mpp_conflict(result.measures["mpp"], entry.default_mpp):
                _log.warning("%s: %s", result.slide, warning)
        verified = result.with_changes(files=files)
        if files.keys() != result.files.keys():
            return verified.with_changes(has_page=False)
        # With the new metadata digests stored, the files of a copied study are hashed only once.
        has_new_metadata = any(
            file != result.files[name] and file.digest == result.files[name].digest
            for name, file in files.items()
        )
        return self.study.store.save_record(verified) if has_new_metadata else result

    def _is_only_corrected(self, entry: SlideInput, result: Record) -> bool:
        """Return whether `result` is replaced only for new corrections or upstream results.

        Such a result stays among the stale ones, which ``wsi review`` measures again.
        """
        if not self._has_current_method(result) or entry.source_problem:
            return False
        names = self._find_changed_inputs(entry, result)
        if not names or not set(names) <= {"corrections", *result.uses}:
            return False
        return not result.files.keys() - self._verify_files(result).keys() - self._page_file_names

    def _describe_change(self, entry: SlideInput, result: Record) -> str | None:
        """Return why `result` is stale for `entry`, or None if it is current."""
        if not self._has_current_method(result):
            return f"the method has changed since wsi {result.package_version}"
        if (names := self._find_changed_inputs(entry, result)) is None:
            return "its region, map or reference cannot be read"
        return f"its {' and '.join(names)} changed" if names else None

    def _find_changed_inputs(self, entry: SlideInput, result: Record) -> list[str] | None:
        """Return the names of the changed inputs of `result`, or None if one is unreadable."""
        uses_default_mpp = result.measures.get("mpp_source") == "option"
        if uses_default_mpp and entry.default_mpp is None:
            entry = replace(entry, default_mpp=result.inputs.get("mpp"))
        try:
            inputs = fingerprint_inputs(
                entry, self.study.registry[entry.name].version, uses_default_mpp
            )
        except WsiError:
            return None
        names = [key for key in inputs | result.inputs if inputs.get(key) != result.inputs.get(key)]
        digests = {
            name: file.digest or "" for name, file in self._upstream_files[entry.name].items()
        }
        digests |= entry.dependencies
        names += [name for name, digest in result.uses.items() if digests.get(name) != digest]
        names += entry.dependencies.keys() - result.uses.keys()
        if not names and entry.source_problem:
            return ["source"]
        return sorted(names)

    def _verify_files(self, result: Record) -> dict[str, StoredFile]:
        """Return the files of `result` that exist and are unmodified, by name.

        A file that several analyses write may match the record of any of them.
        """
        directory = OutputDirectory.from_slide(self.study.store, result.slide)
        file_infos = self._entries_by_slide.get(result.slide) or directory.list_entries()
        verified_files = {}
        for name in result.files:
            versions = (
                r.files[name]
                for r in (result, *self._results_by_slide[result.slide])
                if name in r.files
            )
            matches = (directory.verify_file(name, file, file_infos) for file in versions)
            if file := next(filter(None, matches), None):
                verified_files[name] = file
        return verified_files
