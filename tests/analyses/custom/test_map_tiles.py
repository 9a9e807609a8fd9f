"""`map_tiles` tiles a slide without seams, and passes values between the user's callables."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import shapely
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import wsi
from tests.helpers import read_slide_table, write_regions
from wsi.phantoms import canvas
from wsi.phantoms.prostate import generate_prostate_phantom


@pytest.fixture(scope="module")
def tissue_slide(tmp_path_factory):
    path = tmp_path_factory.mktemp("slide") / "slide.tif"
    canvas.save_slide(path, generate_prostate_phantom("5", (350, 450), 0), 0.4)
    return path


def list_lattice_points(tile):
    y, x = np.mgrid[: len(tile.rgb), : len(tile.rgb)]
    is_on_lattice = ((y + tile.origin.y) % 10 == 0) & ((x + tile.origin.x) % 10 == 0)
    return pd.DataFrame(
        {"x": x[is_on_lattice], "y": y[is_on_lattice], "red": tile.rgb[is_on_lattice][:, 0]}
    )


@settings(max_examples=6)
@given(st.integers(40, 150), st.integers(0, 30))
def test_each_point_is_stored_by_exactly_one_tile(
    tissue_slide, tmp_path_factory, client, size, overlap
):
    out = tmp_path_factory.mktemp("out")
    wsi.map_tiles(
        list_lattice_points,
        tissue_slide,
        out,
        size=size,
        overlap=overlap,
        client=client,
        no_report=True,
    )
    points = read_slide_table(out, "slide", "list_lattice_points").sort_values(["y", "x"])
    np.testing.assert_array_equal(
        points[["y", "x"]], np.mgrid[:280:10, :360:10].reshape(2, -1).T * 1.25
    )
    np.testing.assert_array_equal(
        points["red"], wsi.open_slide(tissue_slide).array(0.5)[::10, ::10, 0].to_numpy().ravel()
    )


@pytest.mark.parametrize("step", [1, 4])
def test_arrays_are_stitched_without_seams(tissue_slide, tmp_path, client, step):
    def filter_minimum(rgb):
        return ndimage.minimum_filter(rgb, (9, 9, 1), mode="constant", cval=255)[::step, ::step]

    wsi.map_tiles(
        lambda tile: filter_minimum(tile.rgb),
        tissue_slide,
        tmp_path,
        size=128,
        overlap=4,
        name="smooth",
        no_report=True,
        client=client,
    )
    stitched = xarray.open_zarr(tmp_path / "slide/smooth.zarr")["smooth"]
    np.testing.assert_array_equal(
        stitched, filter_minimum(wsi.open_slide(tissue_slide).plane(0.5).read())
    )
    assert float(stitched["x"][0]) == 0.25 * step


def test_prepare_setup_and_reduce_pass_their_values(he_slide, tmp_path, client):
    call_log = tmp_path / "setups"

    def create_state():
        call_log.write_text(call_log.read_text() + "x" if call_log.exists() else "x")
        return 100

    def embed_tile(tile):
        return [tile.tissue[tile.core].sum() * tile.mpp**2, tile.context, tile.state]

    def sum_areas(parts):
        return {"area_um2": pd.concat(parts)["value_0"].sum()}

    results = wsi.map_tiles(
        embed_tile,
        he_slide,
        tmp_path / "out",
        size=112,
        mpp=1.0,
        overlap=8,
        prepare=lambda slide: slide.width,
        setup=create_state,
        reduce=sum_areas,
        client=client,
    )
    passed_values = results.table("embed_tile")[["value_1", "value_2"]].compute()
    assert passed_values.drop_duplicates().to_numpy().tolist() == [[1500, 100]]
    assert results.summary["area_um2"][0] == pytest.approx(results.summary["tissue_mm2"][0] * 1e6)
    assert call_log.read_text() == "x"


def test_roi_limits_the_tiles(tissue_slide, tmp_path, client):
    roi = write_regions(tmp_path / "roi.geojson", ("Tumor", shapely.box(0, 0, 240, 240)))
    wsi.map_tiles(
        lambda tile: {"n": 1}, tissue_slide, tmp_path / "out", size=100, roi=roi, client=client
    )
    assert len(read_slide_table(tmp_path / "out", "slide", "lambda")) == 4


def test_function_error_includes_the_traceback_and_the_tile_position(
    tissue_slide, tmp_path, client
):
    def divide_by_zero(tile):
        return 1 / (tile.origin.x - 300)

    with pytest.raises(
        wsi.FunctionError,
        match=r"(?s)slide.tif at the tile from x=375.*ZeroDivisionError.*1 / \(tile.origin.x",
    ):
        wsi.map_tiles(divide_by_zero, tissue_slide, tmp_path, size=100, client=client)
    assert wsi.open_results(tmp_path).summary["status"].tolist() == ["failed"]


def return_factor(tile, factor):
    return {"value": factor}


def test_code_arguments_and_version_are_part_of_the_key(tissue_slide, tmp_path, client):
    run = partial(
        wsi.map_tiles, inputs=tissue_slide, out=tmp_path, client=client, name="f", no_report=True
    )
    run(partial(return_factor, factor=1))
    run(partial(return_factor, factor=1))
    for changed_options in (
        {"func": partial(return_factor, factor=2)},
        {"func": lambda tile: 1},
        {"func": partial(return_factor, factor=1), "version": 2},
    ):
        with pytest.raises(wsi.UsageError, match=r"(function|version) was"):
            run(**changed_options)
    run(partial(return_factor, factor=2), overwrite=True)
    assert read_slide_table(tmp_path, "slide", "f")["value"].tolist() == [2]


def test_deferred_run_returns_the_same_result_as_an_immediate_run(
    he_slide, study_directory, tmp_path, client
):
    graph = wsi.segment_nuclei(he_slide, tmp_path, compute=False, tile=512, no_report=True)
    assert not (tmp_path / "he/nuclei.parquet").exists()
    assert client.compute(graph).result().summary["n_nuclei"][0] == len(
        read_slide_table(study_directory, "he", "nuclei")
    )
