"""Return types, batches, chained steps and edited modules of `map_tiles` functions."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import zarr

import wsi
from tests.helpers import write_small_slide
from wsi.io import parquet
from wsi.pipeline import batching, fingerprint

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture
def slide(working_directory):
    return wsi.open_slide(write_small_slide("a.tif", side=512))


def test_map_dtype_is_promoted_across_tiles(slide):
    def predict_probability(tile):
        return (
            np.full((256, 256), 0.7, np.float32) if any(tile.origin) else np.zeros((256, 256), "u1")
        )

    output = wsi.map_tiles(predict_probability, slide, "out", size=256)["a"].map(
        "predict_probability"
    )
    assert np.unique(output["predict_probability"]).tolist() == pytest.approx([0, 0.7])


def test_arrays_of_different_shapes_raise_an_error(slide):
    with pytest.raises(wsi.FunctionError, match="different shapes"):
        wsi.map_tiles(
            lambda t: t.rgb[:: 1 + any(t.origin), :: 1 + any(t.origin)], slide, "out", size=256
        )


@pytest.mark.parametrize("step", [1, 2])
def test_ambiguous_array_shape_requires_covers(slide, step):
    def extract_red(tile):
        return tile.rgb[tile.core][::step, ::step, 0]

    with pytest.raises(wsi.FunctionError, match="covers="):
        wsi.map_tiles(extract_red, slide, "out", size=128, overlap=64)
    results = wsi.map_tiles(
        extract_red, slide, "out", size=128, overlap=64, covers="core", no_report=True
    )
    np.testing.assert_array_equal(
        results["a"].map("extract_red")["extract_red"], slide.array()[::step, ::step, 0]
    )


def test_empty_dataframe_is_accepted(slide):
    def find_cells(tile):
        n = int(tile.origin.y > 0)
        return pd.DataFrame({"x": [5.0] * n, "y": [5.0] * n, "kind": ["cell"] * n})

    output = wsi.map_tiles(find_cells, slide, "out", size=256)["a"].table("find_cells")
    assert output["kind"].tolist() == ["cell"] * 2


def test_batches_return_the_same_vectors_as_single_tiles(slide):
    def average_tile(tile):
        return tile.rgb.mean((0, 1), np.float32)[None]

    def average_batch(batch):
        with open("sizes", "a") as log:
            log.write(f"{len(batch)} ")
        return np.stack([rgb.mean((0, 1), np.float32) for rgb in batch.rgb])

    wsi.map_tiles(average_tile, slide, "out", size=64, overlap=4, no_report=True)
    result = wsi.map_tiles(average_batch, slide, "out", size=64, overlap=4, batch_size=10)["a"]
    assert sorted(map(int, Path("sizes").read_text().split())) == [4] + [10] * 6
    tables = [result.table(name) for name in ("average_batch", "average_tile")]
    pd.testing.assert_frame_equal(*(t.sort_values(["y", "x"], ignore_index=True) for t in tables))
    vectors = result.vectors("average_batch")
    assert (vectors.shape, vectors.dtype) == ((64, 3), np.float32)
    np.testing.assert_array_equal(vectors, tables[0].filter(like="value_"))
    with pytest.raises(wsi.FunctionError, match="one result per tile"):
        wsi.map_tiles(lambda batch: [1], slide, "out", size=32, batch_size=10)


SECOND_READ = threading.Event()


def wait_for_next_read(batch):
    return [SECOND_READ.wait(20)] * len(batch)


def test_next_batch_is_prefetched_while_the_function_runs(slide, monkeypatch):
    decode_batch = batching.decode_batch

    def record_read(batch):
        if batch[0].origin == (0, 256):
            SECOND_READ.set()
        return decode_batch(batch)

    monkeypatch.setattr(batching, "decode_batch", record_read)
    monkeypatch.setattr(
        fingerprint, "compute_fingerprint", lambda _: fingerprint.Fingerprint("", {})
    )
    roi = shapely.box(0, 0, 512, 200)
    results = wsi.map_tiles(
        wait_for_next_read, slide, "out", size=256, batch_size=1, roi=roi, no_report=True
    )
    assert results["a"].table("wait_for_next_read")["value"].tolist() == [True, True]


def measure_redness(tile):
    nuclei = tile.objects("nuclei", ["geometry"])
    assert (shapely.distance(nuclei["geometry"], shapely.points(nuclei[["x", "y"]])) < 3).all()
    return nuclei.assign(red=tile.rgb[nuclei["y"].astype(int), nuclei["x"].astype(int), 0])


def test_downstream_step_is_recomputed_when_its_upstream_table_changes(slide, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 1)
    assert "no finished table 'nuclei'" in wsi.map_tiles(measure_redness, slide, "out").failed["a"]
    for min_area_um2 in 5, 30:
        options = {"min_area_um2": min_area_um2, "tile": 128, "no_report": True}
        upstream_results = wsi.segment_nuclei(slide, "out", overwrite=True, **options)
        assert upstream_results.summary["measure_redness_status"][0] != "done"
        result = wsi.map_tiles(
            measure_redness, slide, "out", size=100, overlap=9, mpp=0.8, no_report=min_area_um2 > 5
        )["a"]
        tables = [
            result.table(name).sort_values(["x", "y"]) for name in ("nuclei", "measure_redness")
        ]
        np.testing.assert_allclose(*(table[["x", "y"]] for table in tables))


def test_tile_objects_reads_only_nearby_row_groups(slide, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 1)
    wsi.segment_nuclei(slide, "out", tile=128, no_report=True)
    read, groups = parquet.read_group, []
    monkeypatch.setattr(parquet, "read_group", lambda *args: groups.append(args[1]) or read(*args))
    wsi.map_tiles(
        measure_redness, slide, "out", size=120, roi=shapely.box(0, 0, 100, 100), no_report=True
    )
    footer, _ = parquet.read_footer(os.path.abspath("out/a/nuclei.parquet"))
    assert len(set(groups)) == 1 < len(parquet.get_group_extents(footer))


def test_custom_tables_and_maps_export_to_geojson_and_ome_zarr(slide):
    ring = shapely.box(10, 10, 50, 50).difference(shapely.box(20, 20, 30, 30))
    wsi.map_tiles(
        lambda t: pd.DataFrame({"x": [15], "y": [15], "geometry": [ring]}),
        slide,
        "out",
        name="rings",
    )
    wsi.map_tiles(lambda t: {"n": 2}, slide, "out", name="rows", size=512)
    wsi.map_tiles(lambda t: t.rgb[::4, ::4], slide, "out", name="small", size=256)
    files = map(Path, wsi.export("out", gzip=False))
    rings, rows = (json.loads(file.read_bytes())["features"] for file in files)
    assert shapely.geometry.shape(rings[0]["geometry"]).equals(ring)
    assert (rows[0]["geometry"]["coordinates"], rows[0]["properties"]["measurements"]) == (
        [256, 256],
        {"tile_x": 0, "tile_y": 0, "tissue_fraction": 1, "n": 2},
    )
    labels, small = (zarr.open_group(url, mode="r") for url in wsi.export("out", "ome-zarr"))
    assert labels["0"][:].sum() == ring.area
    np.testing.assert_array_equal(small["0"][:].transpose(1, 2, 0), slide.array()[::4, ::4])
    # The first cell covers slide pixels 0 to 3, whose centers are at 0 to 1.5 µm.
    scale, shift = small.attrs["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], shift["translation"]) == ([1, 2, 2], [0, 0.75, 0.75])


EDIT_MODULES_SCRIPT = """
import functools, pathlib, pytest, wsi
from wsi.engine import local

@functools.cache
def load_score():
    import helper
    return helper.get_score()

def score_tile(tile):
    return load_score()

def run_tiles(**options):
    return wsi.map_tiles(score_tile, "a.tif", "out", no_report=True, **options)

pathlib.Path("helper.py").write_text("import deep\\ndef get_score(): return deep.VALUE")
pathlib.Path("deep.py").write_text("VALUE = 1")
with local.start_process_cluster(1, None, "wsi") as client:
    run_tiles(client=client)
    pathlib.Path("deep.py").write_text("VALUE = 222")
    with pytest.raises(wsi.UsageError, match="function was"):
        run_tiles(client=client)
    assert run_tiles(client=client, overwrite=True)["a"].table("score_tile")["value"][0] == 222

    # The worker reads the file while it imports the module, before any task runs.
    pathlib.Path("model.py").write_text("W = int(open('w').read())\\ndef get_weight(): return W")
    pathlib.Path("w").write_text("1")
    import model
    def score_tile(tile):
        return model.get_weight()
    run_tiles(client=client, overwrite=True)
    pathlib.Path("w").write_text("2")
    with pytest.raises(wsi.UsageError, match="w, which your code reads"):
        run_tiles(client=client)
    assert run_tiles(client=client, overwrite=True)["a"].table("score_tile")["value"][0] == 2
"""


def test_edited_module_changes_the_key_and_is_reloaded_by_a_running_worker(slide):
    Path("script.py").write_text(EDIT_MODULES_SCRIPT)
    subprocess.run([sys.executable, "-B", "script.py"], check=True, timeout=120)


def test_channel_first_array_raises_an_error_with_a_hint(slide):
    with pytest.raises(wsi.FunctionError, match=r"not \(3, 256, 256\); .*np.moveaxis"):
        wsi.map_tiles(lambda tile: tile.rgb.transpose(2, 0, 1), slide, "out", size=256)


def test_normalized_tiles_equal_the_normalized_slide(slide):
    result = wsi.map_tiles(
        lambda tile: tile.rgb, slide, "out", size=200, overlap=4, normalize="macenko", name="rgb"
    )["a"]
    np.testing.assert_array_equal(result.map("rgb")["rgb"], slide.array(0.5, normalize="macenko"))


def test_tile_objects_selects_by_intersection_and_its_outlines_are_not_merged(slide):
    bars = [shapely.box(10, 10, 500, 128), shapely.box(10, 128, 500, 200)]
    options = {"inputs": slide, "out": "out", "no_report": True}
    wsi.map_tiles(lambda tile: pd.DataFrame({"geometry": bars}), name="bars", **options)

    def count_bars(tile):
        intersecting = tile.objects("bars", ["x"], intersecting=True)
        return {"centers": len(tile.objects("bars")), "intersecting": len(intersecting)}

    counts = wsi.map_tiles(count_bars, size=120, **options)["a"].table("count_bars")
    assert counts["centers"].sum() == 2
    assert counts.groupby("tile_y")["intersecting"].sum().tolist() == [5, 10, 0, 0, 0]
    copies = wsi.map_tiles(
        lambda tile: tile.objects("bars", intersecting=True), name="copies", size=128, **options
    )["a"].table("copies")
    assert copies.sort_values("y")["geometry"].tolist() == bars
