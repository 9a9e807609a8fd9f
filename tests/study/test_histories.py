"""Stateful test: after any sequence of operations, a final run matches a run in a new directory.

WSI_HISTORIES sets the number of operation sequences, and WSI_HISTORY_SEED the random seed.
"""

import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import shapely
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import wsi
from tests.helpers import wait_until, write_regions
from wsi import storage
from wsi.io import spreadsheets
from wsi.phantoms import canvas
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.phantoms.vessels import generate_vessel_phantom
from wsi.pipeline.workload import StudyWorkload
from wsi.study.index import Collection

SLIDES = st.sampled_from("ab")
ANALYSES = st.sampled_from(["nuclei", "mvd", "grade", "dearray", "score", "chained"])
# In dependency order: later analyses read the results of earlier ones.
ANALYSIS_ORDER = ["dearray", "nuclei", "mvd", "grade", "score", "chained"]
EXPECTED_OUTPUTS = {}


@cache
def generate_slide_bytes(name, version):
    rgb = (
        generate_vessel_phantom(version, (200, 300)).rgb
        if name == "b"
        else generate_prostate_phantom("3", (270, 270), version)
    )
    with tempfile.TemporaryDirectory() as directory:
        canvas.save_slide(Path(directory, "scan.tif"), rgb)
        return Path(directory, "scan.tif").read_bytes()


def compute_scores(tile, factor):
    return tile.rgb[::8, ::8, 0] * np.float32(factor)


def sum_scores(parts):
    return {"total": float(sum(part.sum(dtype=np.float64) for part in parts))}


def count_nuclei(tile):
    return len(tile.objects("nuclei"))


def sum_counts(parts):
    return {"total": int(sum(part["value"].sum() for part in parts))}


def inject_write_failure(call_index):
    """Simulate a killed process: make storage write number `call_index` and all later ones fail."""
    write_counter = count()

    def write_or_raise(write, *arguments, **keywords):
        if next(write_counter) >= call_index:
            raise wsi.RunStopped("killed")
        return write(*arguments, **keywords)

    names = ("write_file", "write_atomically", "commit_path", "create_empty_file")
    names += ("remove_file", "remove_path")
    return mock.patch.multiple(
        storage, **{n: partial(write_or_raise, getattr(storage, n)) for n in names}
    )


def inject_task_failure(call_index):
    """Make the map task with the index ``call_index % 8`` raise an error."""
    task_counter, original_map = count(), StudyWorkload.compute_part

    def map_or_raise(*arguments):
        if next(task_counter) == call_index % 8:
            raise ValueError("a tile failed")
        return original_map(*arguments)

    return mock.patch.object(StudyWorkload, "compute_part", map_or_raise)


@contextmanager
def wait_for_tasks_on_exit(client):
    """Wait on exit until the tasks of a stopped run end, as they would in a killed process."""
    try:
        yield
    finally:
        state, scheduler = client.cluster.workers[0].state, client.cluster.scheduler
        wait_until(lambda: not (scheduler.tasks or state.executing_count), 20)


class StudyStateMachine(RuleBasedStateMachine):
    client, corruption_count = None, 0

    def __init__(self):
        super().__init__()
        self.root_directory = Path(tempfile.mkdtemp())
        self.study_directory = self.root_directory / "study0"
        self.rows = {"a": ("P1", "x"), "b": ("P1", "x")}
        self.slide_versions, self.region_widths = {"a": 0, "b": 0}, {"a": None, "b": None}
        self.parameter_variant, self.move_counter = 0, count(1)
        self.used_analyses, self.user_files, self.saved_index = set(), {}, {}
        self.write_inputs(self.study_directory)

    def write_inputs(self, study_directory):
        study_directory.mkdir(exist_ok=True)
        lines = ["image,patient,arm,roi"]
        for name, version in self.slide_versions.items():
            path = study_directory / f"{name}.tif"
            if not path.exists() or path.read_bytes() != generate_slide_bytes(name, version):
                path.write_bytes(generate_slide_bytes(name, version))
            if width := self.region_widths[name]:
                write_regions(
                    study_directory / f"{name}.geojson", ("Tumor", shapely.box(0, 0, width, 200))
                )
        for name, (patient, arm) in self.rows.items():
            roi = (
                ""
                if self.region_widths.get(name) is None
                else f"{name if self.region_widths[name] else 'typo'}.geojson"
            )
            lines.append(f"{name}.tif,{patient},{arm},{roi}")
        (study_directory / "cohort.csv").write_text("\n".join(lines))

    def call_analysis(self, analysis, study_directory, **options):
        arguments = {
            "inputs": study_directory / "cohort.csv",
            "out": study_directory / "out",
            "client": self.client,
        } | options
        if analysis == "score":
            function = partial(compute_scores, factor=self.parameter_variant + 1)
            return wsi.map_tiles(function, size=144, reduce=sum_scores, **arguments)
        if analysis == "chained":
            return wsi.map_tiles(count_nuclei, size=144, reduce=sum_counts, **arguments)
        if analysis == "nuclei":
            return wsi.segment_nuclei(
                min_area_um2=5 + 20 * self.parameter_variant, tile=144, **arguments
            )
        return {"mvd": wsi.measure_mvd, "grade": wsi.grade, "dearray": wsi.dearray}[analysis](
            **arguments
        )

    @initialize(analysis=ANALYSES)
    def run_first_analysis(self, analysis):
        self.run_analysis(analysis, None, False, False)
        self.swap_index()

    @rule(
        analysis=ANALYSES,
        shard=st.sampled_from([None, "0/2", "1/2"]),
        overwrite=st.booleans(),
        report=st.sampled_from([False] * 3 + [True]),
    )
    def run_analysis(self, analysis, shard, overwrite, report):
        self.used_analyses.add(analysis)
        try:
            self.call_analysis(
                analysis,
                self.study_directory,
                shard=shard,
                overwrite=overwrite,
                no_report=not report,
            )
        except wsi.UsageError as error:
            assert not overwrite
            assert "results with other parameters" in str(error)

    @rule(
        analysis=ANALYSES,
        fault=st.sampled_from([inject_write_failure, inject_task_failure]),
        call_index=st.integers(0, 24),
    )
    def run_with_fault(self, analysis, fault, call_index):
        self.used_analyses.add(analysis)
        with fault(call_index), wait_for_tasks_on_exit(self.client), suppress(wsi.RunStopped):
            self.call_analysis(analysis, self.study_directory, overwrite=True, no_report=True)

    @rule(
        name=st.sampled_from(["a", "b", "typo"]),
        row=st.none() | st.tuples(st.sampled_from(["P1", "P2", ""]), st.sampled_from("xy")),
    )
    def edit_manifest(self, name, row):
        rows = {key: value for key, value in (self.rows | {name: row}).items() if value}
        self.rows = rows or self.rows
        self.write_inputs(self.study_directory)

    @rule(name=SLIDES, width=st.sampled_from([None, 0, 150, 250]))
    def edit_region(self, name, width):
        """Set the region width of slide `name`. A `width` of 0 simulates a mistyped path."""
        self.region_widths[name] = width
        self.write_inputs(self.study_directory)

    @rule(name=SLIDES)
    def rescan_slide(self, name):
        self.slide_versions[name] = 1 - self.slide_versions[name]
        self.write_inputs(self.study_directory)

    @rule()
    def edit_function_and_parameters(self):
        self.parameter_variant = 1 - self.parameter_variant

    @rule(
        relocate=st.sampled_from([os.rename, partial(shutil.copytree, copy_function=shutil.copy)])
    )
    def move_study(self, relocate):
        relocate(
            self.study_directory, target := self.root_directory / f"study{next(self.move_counter)}"
        )
        self.study_directory = target

    @rule(name=SLIDES)
    def remove_slide(self, name):
        with suppress(wsi.UsageError):
            wsi.forget(self.study_directory / "out", name)

    @rule(
        file_index=st.integers(0, 999), corruption=st.sampled_from(["delete", "empty", "truncate"])
    )
    def corrupt_file(self, file_index, corruption):
        files = [p for p in (self.study_directory / "out").rglob("*") if p.is_file()]
        files = sorted(
            p for p in files if p.relative_to(self.study_directory) not in self.user_files
        )
        path = files[file_index % len(files)]
        content = path.read_bytes()
        self.corruption_count += 1
        if corruption == "delete":
            path.unlink()
        else:
            # Truncated text can be classified as an edit, so text files are emptied instead.
            is_text = path.suffix in (".csv", ".html", ".geojson", ".jpg")
            path.write_bytes(
                b"" if corruption == "empty" or is_text else content[: len(content) // 2]
            )

    @rule(analysis=ANALYSES, shards=st.permutations(["0/2", "1/2"]))
    def run_array_job(self, analysis, shards):
        for shard in shards:
            self.run_analysis(analysis, shard, True, False)
        self.assert_stored_tables_are_current()

    @rule()
    def show_status(self):
        with suppress(wsi.UsageError):
            wsi.status(self.study_directory / "out")
            self.assert_stored_tables_are_current()

    @rule()
    def swap_index(self):
        """Restore an earlier index, as a slow concurrent writer would."""
        paths = (self.study_directory / "out/.wsi/index").glob("*")
        earlier_index, self.saved_index = self.saved_index, {p.name: p.read_bytes() for p in paths}
        for name, content in earlier_index.items():
            (self.study_directory / "out/.wsi/index" / name).write_bytes(content)

    def assert_stored_tables_are_current(self):
        """Compare the CSV files with tables that are built without the index."""
        out = self.study_directory / "out"
        with mock.patch.object(Collection, "read_index", lambda collection: collection):
            tables = wsi.open_results(out).tables
        for name, table in tables.items():
            stored_texts = [path.read_bytes().decode() for path in out.glob(f"{name}.*csv")]
            assert spreadsheets.to_csv(table) in stored_texts

    @rule(name=st.sampled_from(["grades.csv", "a/notes.txt", "a/thumbnail.jpg", "b/cores.csv"]))
    def write_user_file(self, name):
        (path := self.study_directory / "out" / name).parent.mkdir(exist_ok=True)
        path.write_text(text := f"user content {len(self.user_files)}\n")
        self.user_files[path.relative_to(self.study_directory)] = text

    def compute_final_outputs(self, study_directory):
        for analysis in sorted(self.used_analyses, key=ANALYSIS_ORDER.index):
            try:
                results = self.call_analysis(analysis, study_directory, no_report=True)
            except wsi.UsageError:
                results = self.call_analysis(
                    analysis, study_directory, no_report=True, overwrite=True
                )
        outputs = {
            name: (study_directory / "out" / path).read_text().replace(str(study_directory), "")
            for name, path in results.paths.items()
            if name.endswith(".csv")
        }
        for name, slide in results.slides.items():
            for stem, _, suffix in (file.partition(".") for file in slide.files):
                if suffix == "parquet":
                    outputs[name, stem] = slide.table(stem).to_csv()
                elif suffix == "zarr":
                    outputs[name, stem] = slide.map(stem).to_dataarray().to_numpy().tobytes()
        return outputs

    def teardown(self):
        try:
            if self.used_analyses:
                self.assert_matches_clean_run()
        finally:
            shutil.rmtree(self.root_directory)

    def assert_matches_clean_run(self):
        inputs = repr(
            [
                sorted(self.rows.items()),
                self.slide_versions,
                self.region_widths,
                self.parameter_variant,
                sorted(self.used_analyses),
            ]
        )
        if inputs not in EXPECTED_OUTPUTS:
            self.write_inputs(self.root_directory / "expected")
            EXPECTED_OUTPUTS[inputs] = self.compute_final_outputs(self.root_directory / "expected")
        assert self.compute_final_outputs(self.study_directory) == EXPECTED_OUTPUTS[inputs]
        assert {
            path: (self.study_directory / path).read_text() for path in self.user_files
        } == self.user_files
        conflicting_names = {
            path.name.replace(".new", "")
            for path in self.study_directory.rglob("*.new*")
            if ".wsi" not in path.parts
        }
        # A file that loses both its record and its marker is preserved as a user file.
        assert self.corruption_count > 1 or conflicting_names <= {
            path.name for path in self.user_files
        }


def test_final_run_matches_clean_run_after_any_operation_sequence(client):
    StudyStateMachine.client = client
    test_settings = settings(
        max_examples=int(os.environ.get("WSI_HISTORIES", 15)),
        stateful_step_count=7,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    run_state_machine_as_test(
        seed(int(os.environ.get("WSI_HISTORY_SEED", 0)))(StudyStateMachine), settings=test_settings
    )
