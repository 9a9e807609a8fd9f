"""The Python API: signatures, docstrings, lazy imports and in-memory inputs."""

import doctest
import inspect
import os
import shutil
import subprocess
import sys
from importlib import import_module

import dask.array
import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
import zarr
from PIL import Image

import wsi
from tests.helpers import ROOT, read_all_files, write_small_slide
from tools.api_reference import get_public_functions
from wsi import models
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma, generate_prostate_phantom
from wsi.phantoms.vessels import generate_vessel_phantom

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    write_small_slide(directory / "slides/a.tif", side=800)
    canvas.save_slide(directory / "cd31.tif", generate_vessel_phantom(0, (600, 600)).rgb)
    core = generate_prostate_phantom("4", (60, 60), 0, round_core=True)
    Image.fromarray(assemble_tma([[core] * 3] * 2, 75)).save(directory / "array.tif")
    (directory / "my.model").write_bytes(models.load_bundled_model("colors").to_bytes())
    return directory


@pytest.mark.parametrize("name", get_public_functions())
def test_public_function_documents_all_keywords_and_passes_doctest(name, example_directory):
    function = get_public_functions()[name]
    text, signature = inspect.getdoc(function), inspect.signature(function)
    assert str(signature.return_annotation) not in ("Any", "typing.Any")
    documented = {
        word.strip("*,") for line in text.splitlines() if line[:1].strip() for word in line.split()
    }
    assert signature.parameters.keys() - {"self"} <= documented
    shutil.copytree(example_directory, ".", dirs_exist_ok=True)
    example = doctest.DocTestParser().get_doctest(text, {"wsi": wsi}, name, None, 0)
    assert example.examples
    assert not doctest.DocTestRunner().run(example).failed


def test_signature_lists_model_fields_with_defaults():
    keywords = inspect.signature(wsi.measure_mvd).parameters
    assert (keywords["hotspots"].default, keywords["tile"].default) == (3, 2048)
    assert "options" not in keywords


@pytest.mark.parametrize("package_name", ["wsi", "wsi.analyses", "wsi.nuclei"])
def test_lazy_exports_resolve(package_name):
    package = import_module(package_name)
    assert [name for name in package.__all__ if not hasattr(package, name)] == []
    assert not hasattr(package, "undefined_name")


def test_package_import_defers_slow_libraries():
    code = "import sys, wsi, wsi.nuclei; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"numpy", "pydantic", "dask"}.intersection(modules)


@pytest.mark.parametrize(
    ("to_array", "options"),
    [
        (lambda slide: slide.array().to_numpy(), {"mpp": 0.5}),
        (lambda slide: dask.array.from_array(slide.array().to_numpy(), 100), {"mpp": 0.5}),
        (lambda slide: zarr.array(slide.array().to_numpy()), {"mpp": 0.5}),
        (lambda slide: slide.array().transpose("c", "x", "y"), {}),
        (lambda slide: slide.zarr(), {}),
    ],
    ids=["numpy", "dask", "zarr", "xarray", "group"],
)
def test_in_memory_image_matches_file_result(to_array, options):
    slide = wsi.open_slide(write_small_slide("a.tif"))
    assert (
        wsi.segment_nuclei(to_array(slide), "out", dry_run=True, **options)["problems"].isna().all()
    )
    assert not os.path.exists("out")
    results = wsi.segment_nuclei([slide, to_array(slide)], "out", no_report=True, **options)
    assert results["image"].table("nuclei").equals(results["a"].table("nuclei"))
    assert results["image"].slide.mpp == 0.5
    assert list(wsi.segment_nuclei(to_array(slide), "out", no_report=True, **options)) == [
        "a",
        "image",
    ]
    wsi.forget("out", "image")
    assert not read_all_files("out/.wsi/inputs")


def test_non_rgb_array_is_rejected():
    for pixels in np.zeros((50, 50), "u1"), np.zeros((50, 50, 3)), np.zeros((5, 50, 50, 3), "u1"):
        with pytest.raises(wsi.UsageError, match="RGB"):
            wsi.segment_nuclei(pixels, "out", mpp=0.5)


def test_dataframe_is_read_as_manifest():
    slides = [write_small_slide("a.tif"), write_small_slide("b.tif", 1)]
    table = pd.DataFrame({"image": slides, "Patient": [7, None], "age": [61.5, 70]})
    summary = wsi.segment_nuclei(table, "out").summary
    assert summary[["patient", "age"]].to_numpy().tolist() == [["7", "61.5"], [None, "70.0"]]


def test_roi_accepts_geometry_and_geodataframe():
    left, right = shapely.box(0, 0, 150, 300), shapely.box(150, 0, 300, 300)
    all_nuclei = wsi.segment_nuclei(write_small_slide("a.tif"), "whole")["a"].table("nuclei")
    expected = [(all_nuclei["x"] < 150).sum(), (all_nuclei["x"] > 150).sum()]
    assert wsi.segment_nuclei("a.tif", "one", roi=left).summary["n_nuclei"][0] == expected[0]
    frame = geopandas.GeoDataFrame({"classification": ["Stroma", "Tumor"]}, geometry=[left, right])
    regions = wsi.segment_nuclei("a.tif", "two", roi=frame).regions
    assert dict(regions[["region", "n_nuclei"]].to_numpy()) == dict(
        zip(["Stroma", "Tumor"], expected, strict=True)
    )


def test_heatmap_uses_slide_pixel_coordinates():
    result = wsi.map_tiles(lambda tile: tile.tissue, write_small_slide("a.tif"), "out", name="m")[
        "a"
    ]
    ax = wsi.plot.heatmap(result.slide, result.map("m")["m"])
    assert ax.collections[0].get_coordinates()[-1, -1].tolist() == [300, 300]


def test_overlay_draws_each_ring_separately():
    ring = shapely.box(10, 10, 90, 90) - shapely.box(40, 40, 60, 60)
    objects = pd.DataFrame({"geometry": [ring | shapely.box(200, 200, 220, 220)]})
    ax = wsi.plot.overlay(wsi.open_slide(write_small_slide("a.tif")), objects)
    lengths = [shapely.LineString(line).length for line in ax.collections[0].get_segments()]
    assert sorted(lengths) == [80, 80, 320]


@pytest.mark.parametrize("stage", ["grade", "angiogenesis"])
def test_model_with_nan_or_missing_arrays_is_rejected(stage, working_directory):
    valid_model = models.load_bundled_model(stage)
    nan_arrays = {
        name: array * np.nan if array.dtype.kind == "f" else array
        for name, array in valid_model.arrays.items()
    }
    for arrays, cause in (
        (nan_arrays, "NaN"),
        (dict(list(valid_model.arrays.items())[1:]), "lacks its"),
    ):
        (working_directory / "bad.model").write_bytes(
            models.Model(valid_model.card, arrays).to_bytes()
        )
        with pytest.raises(wsi.UsageError, match=cause):
            (wsi.grade if stage == "grade" else wsi.measure_mvd)("a.tif", "out", model="bad.model")
