"""Each limit is lowered to the size of a small input, which must then be refused."""

import numpy as np
import pandas as pd
import pytest
import shapely

import wsi
from tests.analyses.embeddings.mean_encoder import write_encoder
from tests.helpers import write_regions, write_small_slide
from wsi import limits
from wsi.analyses.distances.objects import ObjectTable
from wsi.io.annotations.annotation_files import read_annotations
from wsi.io.sources import Source


@pytest.fixture
def slide(working_directory, monkeypatch):
    """A slide whose pixels must not be read."""
    monkeypatch.setattr("wsi.slides.plane.Plane.read", lambda *_: pytest.fail("pixels were read"))
    return write_small_slide("a.tif", side=600)


def test_too_many_tiles_are_refused(slide, monkeypatch):
    monkeypatch.setattr(limits, "SLIDE_TILES", 35)
    message = "36 tiles of 100 px at 0.5 µm per pixel would cover it, and the limit is 35"
    with pytest.raises(wsi.SlideError, match=message):
        wsi.TileDataset(slide, size=100)
    options = {"encoder": write_encoder(), "tile_size": 100}
    assert message in wsi.embed(slide, "out", **options, dry_run=True).to_csv()
    assert message in wsi.embed(slide, "out", **options).summary.to_csv()
    problems = wsi.map_tiles(label_pixels, slide, "labels", size=100, instances=True, dry_run=True)
    assert message in problems.to_csv()


def label_pixels(tile):
    """Return 100 objects of one pixel in the core of `tile`."""
    labels = np.zeros(tile.rgb.shape[:2], np.int32)
    labels[tile.core][2:22:2, 2:22:2] = np.arange(1, 101).reshape(10, 10)
    return labels


@pytest.mark.parametrize(("limit", "is_refused"), [(400, False), (399, True)])
def test_too_many_instances_are_refused(limit, is_refused, working_directory, client, monkeypatch):
    monkeypatch.setattr(limits, "INSTANCE_OBJECTS", limit)
    slide = write_small_slide("a.tif")
    results = wsi.map_tiles(label_pixels, slide, "out", size=150, instances=True, client=client)
    assert ("more than 399 objects" in results.failed.get("a", "")) == is_refused


@pytest.mark.parametrize(
    ("name", "limit", "message"),
    [("SLIDE_SIDE_PX", 599, "limit of 599 pixels per side"), ("SLIDE_SIDE_MM", 0.2, "over 0.2 mm")],
)
def test_too_large_slide_is_refused(name, limit, message, slide, monkeypatch):
    monkeypatch.setattr(limits, name, limit)
    with pytest.raises(wsi.SlideError, match=message):
        wsi.open_slide(slide)


def test_too_large_tile_is_refused(slide):
    with pytest.raises(wsi.UsageError, match="at most 8192 with its overlap"):
        wsi.map_tiles(label_pixels, slide, "out", size=8000, overlap=100)


def test_too_coarse_slide_is_refused(slide):
    manifest = pd.DataFrame({"image": [slide], "mpp": [1.1]})
    assert "1.0 µm or finer" in wsi.segment_nuclei(manifest, "out", dry_run=True).to_csv()


@pytest.mark.parametrize(
    ("name", "message"), [("TABLE_BYTES", "limit"), ("TABLE_CELLS", "limit of 3 cells")]
)
def test_too_large_manifest_is_refused(name, message, slide, working_directory, monkeypatch):
    (working_directory / "a.csv").write_text("image,patient\na.tif,P1\n")
    monkeypatch.setattr(limits, name, 3)
    with pytest.raises(wsi.UsageError, match=message):
        wsi.TileDataset("a.csv")


@pytest.mark.parametrize(
    ("name", "file_name"),
    [("REGION_VERTICES", "a.geojson"), ("RESULT_REGION_VERTICES", "a.parquet")],
)
def test_too_many_vertices_are_refused(name, file_name, tmp_path, monkeypatch):
    write_regions(tmp_path / "a.geojson", ("Tumor", square := shapely.box(0, 0, 99, 99)))
    pd.DataFrame({"geometry": [square.wkb]}).to_parquet(tmp_path / "a.parquet")
    assert len(read_annotations(str(tmp_path / file_name), None)) == 1
    monkeypatch.setattr(limits, name, 3)
    with pytest.raises(wsi.SlideError, match="limit of 3 vertices"):
        read_annotations(str(tmp_path / file_name), None)


@pytest.mark.parametrize(
    ("name", "limit", "message"),
    [
        ("COMPARTMENT_CLASSES", 2, "2 to 2 classes, not 3"),
        ("COMPARTMENT_TRAINING_SLIDES", 0, "have annotations; the limit is 0"),
    ],
)
def test_too_large_compartment_training_is_refused(
    name, limit, message, slide, working_directory, monkeypatch
):
    regions = [(label, shapely.box(0, 0, 200, 200)) for label in ("Tumor", "Stroma", "Fat")]
    write_regions(working_directory / "a.geojson", *regions)
    monkeypatch.setattr(limits, name, limit)
    with pytest.raises(wsi.UsageError, match=message):
        wsi.train("compartments", working_directory, "a.model")


def test_too_long_vector_is_refused(slide, monkeypatch):
    monkeypatch.setattr(limits, "EMBEDDING_LENGTH", 2)
    with pytest.raises(wsi.UsageError, match="3 values per tile, and the limit is 2"):
        wsi.embed(slide, "out", encoder=write_encoder())


def test_too_many_objects_for_distances_are_refused(tmp_path, monkeypatch):
    pd.DataFrame({"x": [0, 1], "y": [0, 1]}).to_parquet(path := tmp_path / "a.parquet")
    monkeypatch.setattr(limits, "DISTANCE_OBJECTS", 2)
    source = Source(url=str(path))
    assert ObjectTable.from_source(source, ()).group_sizes == [2]
    monkeypatch.setattr(limits, "DISTANCE_OBJECTS", 1)
    with pytest.raises(wsi.SlideError, match="2 rows; the limit for distances is 1"):
        ObjectTable.from_source(source, ())
