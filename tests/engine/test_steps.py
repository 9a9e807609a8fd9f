import gc
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely

import wsi
from tests.helpers import read_slide_table, save_corrections, write_regions
from tests.thread_cluster import start_thread_cluster
from wsi.engine import execution, steps
from wsi.engine.steps import Step
from wsi.engine.workload import TaskPlan, WorkItem, Workload
from wsi.io.edits import VesselEdit


class TreeWorkload(Workload):
    """Sums the indices of six parts in pairs. An item named "bad" fails in its first step."""

    title, shared_file, preload = "tree", __file__, __name__
    resources, runs_user_code = None, False

    def __init__(self, directory):
        self.directory, self.module_digests = directory, {}

    def plan_item(self, item):
        return TaskPlan(6, f"{self.directory}/{item.name}")

    def compute_part(self, plan, index):
        return {"numbers": pa.table({"value": [index]})}

    def reduce_parts(self, plan, parts):
        if plan.parts_directory.endswith("bad") and 0 in parts.indices:
            raise ValueError("the first pair is invalid")
        return sum(part["numbers"]["value"][0].as_py() for part in parts)

    def build_reduce(self, plan, parts):
        pairs = (parts.take([start, start + 1]) for start in (0, 2, 4))
        return Step(tuple, [Step(self.reduce_parts, plan, pair) for pair in pairs])

    def describe_part(self, plan, index):
        return ""


@pytest.fixture(scope="module")
def large_client():
    with start_thread_cluster(8) as cluster_client:
        yield cluster_client


def count_step_tasks(client):
    prefixes = client.cluster.scheduler.task_prefixes
    return prefixes["reduce_step"].state_counts["processing"] if "reduce_step" in prefixes else 0


def run_tree(client, directory, names):
    errors, items = {}, [WorkItem(name, name) for name in names]
    values = execution.run_workload(
        TreeWorkload(directory),
        items,
        execution.ClusterOptions(client),
        lambda item, error: errors.update({item.name: str(error)}),
    )
    return values, errors


def test_steps_are_tasks_only_when_threads_are_idle(client, large_client, tmp_path):
    for cluster_client, expected_task_count in (client, 0), (large_client, 4):
        previous_count = count_step_tasks(cluster_client)
        assert run_tree(cluster_client, tmp_path, ["a"]) == ({"a": (1, 5, 9)}, {})
        assert count_step_tasks(cluster_client) - previous_count == expected_task_count


def test_failed_step_fails_only_its_item(large_client, tmp_path):
    values, errors = run_tree(large_client, tmp_path, ["bad", "good"])
    assert values["good"] == (1, 5, 9)
    assert errors == {"bad": "bad: failed (ValueError: the first pair is invalid)"}


def test_step_recomputes_a_corrupt_part(large_client, tmp_path):
    run_tree(large_client, tmp_path, ["a"])
    (tmp_path / "a/000003").write_bytes(b"corrupt")
    assert run_tree(large_client, tmp_path, ["a"]) == ({"a": (1, 5, 9)}, {})


def test_shared_step_runs_once_and_is_freed_after_its_last_use():
    references = []

    def create_array():
        references.append(weakref.ref(array := np.ones(3)))
        return array

    def count_live_arrays(*sums):
        gc.collect()
        return sums, [reference() is not None for reference in references]

    array = Step(create_array)
    root = Step(count_live_arrays, Step(np.sum, array), Step(np.sum, [array, array]))
    assert steps.index_dependencies(root) == ((), (0,), (0,), (1, 2))
    assert steps.run_steps(root) == ((3, 6), [False])


def test_mvd_in_parallel_bands_equals_mvd_in_one_task(
    ihc_slide, client, large_client, tmp_path, monkeypatch
):
    def measure_with_edits(out, **options):
        results = wsi.measure_mvd(ihc_slide, out, no_report=True, **options)
        vessels = results["ihc"].table("vessels").query("kind == 'microvessel'")
        first, last = (vessels["geometry"].iloc[i].representative_point() for i in (0, -1))
        save_corrections(
            out,
            "ihc",
            VesselEdit(add=False, at=(last.x, last.y)),
            VesselEdit(add=True, at=(first.x, first.y)),
            VesselEdit(add=False, at=(1, 1)),
            VesselEdit(add=True, at=(1500, 2)),
        )
        return wsi.measure_mvd(ihc_slide, out, no_report=True, **options)

    expected = measure_with_edits(tmp_path / "one", client=client)
    monkeypatch.setattr("wsi.analyses.mvd.bands._BAND_PX", 1)
    monkeypatch.setattr("wsi.io.parquet_assembly._MIN_ENCODED_BYTES", 1000)
    actual = measure_with_edits(tmp_path / "bands", client=large_client, tile=600)
    for name in ("vessels", "subimages", "hotspots"):
        tables = (read_slide_table(tmp_path / out, "ihc", name) for out in ("one", "bands"))
        pd.testing.assert_frame_equal(*tables, check_exact=True)
    summaries = (results.summary.drop(columns="reviewed_at") for results in (actual, expected))
    pd.testing.assert_frame_equal(*summaries, check_exact=True)
    reasons = [sorted(results.records[0].unapplied.values()) for results in (actual, expected)]
    assert reasons[0] == reasons[1]
    assert {"no microvessel is found there", "the model finds this vessel itself"} <= {*reasons[0]}


def test_encoded_nuclei_with_parallel_neighborhoods_equal_those_of_one_task(
    he_slide, client, large_client, tmp_path, monkeypatch
):
    roi = write_regions(
        tmp_path / "roi.geojson",
        ("A", shapely.box(0, 0, 900, 1300)),
        ("B", shapely.box(600, 0, 1500, 1300)),
    )
    options = {"neighbourhood": True, "roi": roi, "no_report": True}
    expected = wsi.segment_nuclei(he_slide, tmp_path / "one", client=client, **options)
    monkeypatch.setattr("wsi.analyses.nuclei.neighborhoods._PARTS_PER_BAND", 4)
    monkeypatch.setattr("wsi.io.parquet_assembly._MIN_ENCODED_BYTES", 10_000)
    actual = wsi.segment_nuclei(
        he_slide, tmp_path / "many", client=large_client, tile=256, **options
    )
    assert pq.read_metadata(tmp_path / "many/he/nuclei.parquet").num_row_groups > 5
    tables = (read_slide_table(tmp_path / out, "he", "nuclei") for out in ("one", "many"))
    pd.testing.assert_frame_equal(
        *(table.sort_values("id", ignore_index=True) for table in tables), check_exact=True
    )
    pd.testing.assert_frame_equal(actual.regions, expected.regions, check_exact=True)
