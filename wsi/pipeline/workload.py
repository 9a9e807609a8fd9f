"""The engine workload that plans, maps and reduces a job on the slides of a study."""

import json
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

import wsi
from wsi import limits, storage
from wsi.engine.file_access import FileAccesses
from wsi.engine.parts import Part, Parts
from wsi.engine.steps import Step
from wsi.engine.workload import TaskPlan, WorkItem, Workload
from wsi.imaging.boxes import Box
from wsi.io.cohort import SlideInput
from wsi.io.references import fingerprint_reference
from wsi.pipeline import data_files, region_outputs, tiling, upstream
from wsi.pipeline.job import Job
from wsi.pipeline.prefetching import prefetch_tiles
from wsi.pipeline.work import MapOutput, Plan, Work
from wsi.slides.readers import formats
from wsi.slides.readers.prefetch import use_segments
from wsi.slides.slide import Slide
from wsi.slides.tiles import Tile
from wsi.study import commit, input_copies
from wsi.study.records import FORMAT_VERSION, Outcome, Record, StoredFile
from wsi.study.store import Store
from wsi.types import Array, Json

_SETUP_LOCK = threading.Lock()


@dataclass(frozen=True)
class PendingSlide(WorkItem):
    """A slide that must be analyzed, or whose page must be written."""

    entry: SlideInput
    version: str | None
    """The version identifier of the slide file."""
    record: Record
    """The attempt, or the finished result if only its page is missing."""
    upstream_files: dict[str, StoredFile]
    """The files of the slide's other current results."""


@dataclass(frozen=True)
class PlannedSlide(TaskPlan):
    """An opened slide, with the (y, x) origins of the tiles of each task."""

    pending: PendingSlide
    record: Record
    slide: Slide
    plan: Plan
    tasks: list[Array]
    square_px: int


def fingerprint_inputs(entry: SlideInput, version: str | None, uses_default_mpp: bool) -> Json:
    """Return the input values and file digests that must be unchanged to reuse stored work."""
    inputs = {
        "file": version,
        "mpp": entry.mpp or (entry.default_mpp if uses_default_mpp else None),
        "roi_source": entry.roi_source,
        **entry.tma_settings,
        "corrections": list(entry.edits) or None,
        "reference": entry.reference and fingerprint_reference(entry.reference),
    }
    for name, url in entry.auxiliary_files.items():
        with formats.convert_read_errors(url):
            inputs[name] = storage.compute_digest(storage.read_file(url, limits.REGION_FILE_BYTES))
    return {name: value for name, value in inputs.items() if value is not None}


class StudyWorkload(Workload[PendingSlide, PlannedSlide]):
    def __init__(self, job: Job, store: Store, *, report: bool) -> None:
        self.job, self.store, self.report = job, store, report
        self.title, self.resources = job.analysis.name, job.resources
        self.preload = type(job).__module__
        self.state_bytes, self.has_heavy_reduce = job.state_bytes, job.has_heavy_reduce
        self.shared_file = store.get_state_url("recipes", f"{job.analysis.name}.json")
        self.runs_user_code, self.module_digests = bool(job.user_code), job.user_modules
        self._state: list[Any] = []
        self._data_files = data_files.DataFileTracker(job, store)

    def register_accesses(self, accesses: FileAccesses) -> None:
        self._data_files.register_accesses(accesses)

    def plan_item(self, item: PendingSlide) -> PlannedSlide | None:
        if not self.store.has_slide(item.name):
            return None
        job, slide = self.job, item.entry.open_slide()
        inputs = fingerprint_inputs(item.entry, item.version, slide.mpp_source == "option")
        record = item.record.with_changes(inputs=inputs)
        # Dask repeats this task after a worker loss, and a concurrent run may have finished first.
        if record.status != "done" and self._has_finished_result(record):
            return None
        item.entry.check_sources()
        with self._data_files.track_accesses(item.entry.url):
            create_plan = job.plan_page if record.status == "done" else job.plan
            plan = create_plan(item.entry, slide)
        if record.status == "done":
            return PlannedSlide(0, "", item, item.record, slide, plan, [], 0)
        tasks: list[Array] = []
        square_px = 0
        if plan.mask is not None:
            plane = slide.plane(job.mpp)
            tasks, square_px = tiling.group_tiles(
                plan.mask, plane, job.mpp, job.size, job.batch_size, job.square_px, job.min_tissue
            )
        key = [
            job.recipe,
            inputs,
            job.size,
            job.batch_size,
            record.rerun,
            wsi.__version__,
            record.revision,
            *sorted(item.entry.dependencies.items()),
        ]
        record = record.with_changes(
            status="running",
            parts=storage.compute_digest(json.dumps(key, sort_keys=True)),
            n_parts=len(tasks),
            started=time.time(),
        )
        parts_url = self.store.get_parts_url(record)
        return PlannedSlide(len(tasks), parts_url, item, record, slide, plan, tasks, square_px)

    def prepare_storage(self, task_plan: PlannedSlide) -> None:
        self.store.remove_parts(task_plan.record, keep_current=True)
        self.store.save_record(task_plan.record)

    def has_remote_input(self, task_plan: PlannedSlide) -> bool:
        return not storage.is_local(task_plan.slide.url)

    def prefetch_input(
        self, task_plan: PlannedSlide, indices: Sequence[int]
    ) -> AbstractContextManager[None]:
        job, slide = self.job, task_plan.slide
        origins = np.concatenate([task_plan.tasks[index] for index in indices])
        return use_segments(
            prefetch_tiles(slide, job.mpp, origins, job.size, job.overlap, task_plan.square_px)
        )

    def compute_part(self, task_plan: PlannedSlide, index: int) -> Part:
        job, plan, corners = self.job, task_plan.plan, task_plan.tasks[index]
        assert plan.mask is not None
        plane = task_plan.slide.plane(job.mpp)
        is_local = storage.is_local(task_plan.slide.url)
        read_pixels = tiling.create_tile_reader(
            plane, corners, job.size, job.overlap, task_plan.square_px, is_local
        )
        upstream_results = upstream.UpstreamResults(
            f"{self.store.url}/{task_plan.pending.name}", task_plan.pending.upstream_files
        )
        is_first_task = not self._state
        tile_arguments = (
            job.overlap,
            job.mpp,
            plane,
            plan.mask,
            read_pixels,
            plan.context,
            self._get_worker_state(),
        )
        tile_box = Box.from_shape((job.size, job.size))
        tiles = (
            Tile(tile_box.translate(*corner), *tile_arguments, upstream_results.read_objects)
            for corner in corners.tolist()
        )
        with self._data_files.track_accesses(task_plan.pending.entry.url, rescan=is_first_task):
            return upstream_results.attach_dependencies(job.map_task(tiles))

    def _get_worker_state(self) -> Any:
        """Return the result of `job.setup`, which runs once per process."""
        with _SETUP_LOCK:
            if not self._state:
                with self._data_files.track_accesses():
                    state = self.job.setup()
                self._state = [state]
        return self._state[0]

    def build_reduce(self, task_plan: PlannedSlide, parts: Parts) -> Step:
        combined = None
        if task_plan.record.status != "done":
            job_parts = parts.transform(upstream.remove_dependencies)
            combined = self.job.combine(
                MapOutput(task_plan.pending.entry, task_plan.plan, job_parts, task_plan.tasks)
            )
        return Step(self.reduce_parts, task_plan, parts, combined)

    def reduce_parts(self, task_plan: PlannedSlide, parts: Parts, combined: Any = None) -> None:
        record, entry = task_plan.record, task_plan.pending.entry
        directory = f"{self.store.url}/{record.slide}"
        stored_urls = {name: f"{directory}/{file.path}" for name, file in record.files.items()}
        storage.remove_stale_files(directory)
        with storage.create_staging_directory(directory) as staging_directory:
            work = Work(
                self.job.analysis,
                entry,
                task_plan.slide,
                task_plan.plan,
                self._build_provenance(task_plan),
                staging_directory.as_posix(),
                stored_urls,
                combined,
            )
            if record.status != "done":
                outcome, upstream_digests = self._run_job_reduce(task_plan, work, parts)
                region_outputs.write_regions_file(work)
                outcome = region_outputs.add_tumor_measures(work, outcome)
                scope = task_plan.plan.scope
                outcome = outcome.with_changes(quality=self.job.measure_quality(work))
                if tma := scope and scope.tma:
                    tma.write_files(work.staging_directory, work.provenance)
                    unapplied = outcome.unapplied | tma.unapplied_edits
                    outcome = outcome.with_changes(**tma.outcome_fields, unapplied=unapplied)
                record = record.with_changes(
                    **outcome.to_dict(),
                    uses=upstream_digests | entry.dependencies,
                    given=input_copies.copy_input_files(
                        self.store, record.slide, entry.auxiliary_files
                    ),
                    status="done",
                    corrects=False,
                    finished=time.time(),
                )
            if self.report:
                record = record.with_changes(methods=self._write_page(work, record))
            record = record.with_changes(has_page=self.report, patients=[])
            commit.commit_result(
                self.store,
                record,
                staging_directory,
                [*entry.auxiliary_files.values(), *entry.manifests],
            )

    def _run_job_reduce(
        self, task_plan: PlannedSlide, work: Work, parts: Parts
    ) -> tuple[Outcome, dict[str, str]]:
        """Return the outcome, and the digests of the upstream files that `parts` depend on."""
        upstream_digests: dict[str, str] = {}

        def collect_dependencies(part: Part) -> Part:
            upstream_digests.update(upstream.get_dependencies(part))
            return upstream.remove_dependencies(part)

        job_parts = parts.transform(collect_dependencies)
        if work.combined is not None and task_plan.pending.upstream_files:
            # Earlier steps have read the parts, possibly on other workers.
            list(job_parts.select())
        with self._data_files.track_accesses(work.entry.url):
            return self.job.reduce(work, job_parts), upstream_digests

    def _write_page(self, work: Work, record: Record) -> str:
        """Write the page of `record` to the staging directory, and return its methods text."""
        from wsi.report import slide

        page = self.job.page(work, record)
        for name, content in slide.render_page_files(self.job.analysis, record, page).items():
            storage.create_file(f"{work.staging_directory}/{name}", content)
        return page.methods

    def _build_provenance(self, task_plan: PlannedSlide) -> Json:
        slide = task_plan.slide
        return {
            "format_version": FORMAT_VERSION,
            "package_version": wsi.__version__,
            "analysis": self.job.analysis.name,
            "recipe": self.job.recipe,
            "source": storage.get_file_name(task_plan.pending.source),
            "source_identity": task_plan.pending.version,
            "source_mpp": slide.mpp,
            "source_pixel_um": slide.pixel_size,
            "source_shape": (slide.height, slide.width),
        }

    def is_current(self, task_plan: PlannedSlide, part: Part) -> bool:
        current_digests = {
            name: file.digest or "" for name, file in task_plan.pending.upstream_files.items()
        }
        return upstream.get_dependencies(part).items() <= current_digests.items()

    def is_finished(self, task_plan: PlannedSlide) -> bool:
        return self._has_finished_result(task_plan.record)

    def _has_finished_result(self, attempt: Record) -> bool:
        result = self.store.load_finished_record(attempt)
        return bool(
            result
            and not attempt.supersedes(result)
            and (result.inputs, result.recipe) == (attempt.inputs, attempt.recipe)
            and attempt.uses.items() <= result.uses.items()
        )

    def describe_part(self, task_plan: PlannedSlide, index: int) -> str:
        y, x = task_plan.tasks[index][0] * task_plan.slide.plane(self.job.mpp).scale
        return f" at the tile from x={x:.0f}, y={y:.0f}"
