import doctest
import pickle
import subprocess
import sys

import fsspec
import numpy as np
import pandas as pd
import pytest
import shapely

import wsi
from tests.helpers import ROOT, write_regions, write_small_slide
from tests.servers import SignedUrlHandler, serve_directory
from wsi.phantoms import canvas

REGIONS = ("Tumor", shapely.box(0, 0, 700, 1300)), ("Stroma", shapely.box(700, 400, 1500, 900))


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    for seed, name in enumerate(["one/a.tif", "two/a.tif", "b.tif"]):
        write_small_slide(directory / name, seed)
    (directory / "cohort.csv").write_text(
        "image,patient,grade,region,note\n"
        "one/a.tif,P1,10,apex,\ntwo/a.tif,P2,9,base,repeat\nb.tif,P1,10,base,\n"
    )
    return directory / "cohort.csv"


def stack_images(items):
    return np.stack([item["image"] for item in items])


def test_tiles_and_pixels_equal_those_of_slide_tiles(he_slide, tmp_path):
    roi = write_regions(tmp_path / "he.geojson", *REGIONS)
    options = {"size": 100, "overlap": 8, "mpp": 0.8, "min_tissue": 0.5, "normalize": "macenko"}
    dataset = wsi.TileDataset(he_slide, roi=tmp_path, label="region", **options)
    slide = wsi.open_slide(he_slide)
    tiles, table = slide.tiles(roi=roi, **options), dataset.table()
    np.testing.assert_array_equal(stack_images(dataset), tiles)
    for name in "tile_x", "tile_y", "tissue_fraction", "region":
        assert table[name].tolist() == tiles[name].to_numpy().tolist()
    assert dataset.classes == ["Stroma", "Tumor"]
    assert table["label"].tolist() == (table["region"] == "Tumor").astype(int).tolist()
    assert 0.5 <= table["tissue_fraction"].min() < 1
    assert len(tiles) < len(slide.tiles(100, 8, 0.8, roi=roi)) < len(slide.tiles(100, 8, 0.8))
    assert set(slide.tiles(100, roi=roi, roi_class="stroma")["region"].to_numpy()) == {"Stroma"}
    top, left = int(tiles["origin_y"][-1]), int(tiles["origin_x"][-1])
    expected = slide.array(0.8, normalize="macenko")[top : top + 116, left : left + 116]
    np.testing.assert_array_equal(dataset[-1]["image"][: len(expected)], expected)


def test_slide_tiles_of_different_regions_have_different_dask_keys(he_slide):
    slide = wsi.open_slide(he_slide)
    boxes = shapely.box(400, 400, 600, 600), shapely.box(600, 400, 800, 600)
    left, right = (slide.tiles(200, 0, roi=box, min_tissue=0.5) for box in boxes)
    assert left.shape == right.shape == (1, 200, 200, 3)
    assert (left.data != right.data).any().compute()


def test_items_have_manifest_columns_and_match_the_table(manifest):
    dataset = wsi.TileDataset(manifest, size=200, label="grade", transform=np.shape)
    items = list(dataset)
    assert dataset.classes == ["9", "10"]
    assert len(items) == 12
    assert items[-1] == {
        "image": (200, 200, 3),
        "slide": "b",
        "patient": "P1",
        "grade": "10",
        "manifest_region": "base",
        "note": "",
        "x": 300,
        "y": 300,
        "tile_x": 200,
        "tile_y": 200,
        "tissue_fraction": pytest.approx(0.25, abs=0.02),
        "region": "",
        "label": 1,
    }
    assert dataset.table()["slide"].nunique() == 3
    assert dataset.table().to_dict("records") == [
        {name: value for name, value in item.items() if name != "image"} for item in items
    ]
    assert dataset.__getitems__([11, 0, np.int64(11), -7]) == [items[i] for i in (11, 0, 11, 5)]
    with pytest.raises(IndexError):
        dataset[12]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "grad"}, "not one of region, slide, patient, grade"),
        ({"label": "note"}, "no value for the slide a-"),
        ({"label": "region"}, "pass roi"),
        ({"min_tissue": 50}, "fraction"),
        ({"normalize": True}, "normalize must be"),
        ({"tile_size": 224}, "unknown key 'tile_size'"),
    ],
)
def test_invalid_arguments_are_rejected(manifest, options, message):
    with pytest.raises(wsi.UsageError, match=message):
        wsi.TileDataset(manifest, **options)


def test_in_memory_image_is_rejected():
    with pytest.raises(wsi.UsageError, match="reads files"):
        wsi.TileDataset(np.zeros((50, 50, 3), np.uint8), source_mpp=0.5)


def test_unusable_slide_is_an_error_unless_skipped(manifest, tmp_path, caplog):
    canvas.save_slide(tmp_path / "blank.tif", np.full((300, 300, 3), 240, np.uint8))
    inputs = [tmp_path / "missing.tif", tmp_path / "blank.tif", manifest.parent / "b.tif"]
    with pytest.raises(wsi.SlideError, match=r"missing\.tif: no such file"):
        wsi.TileDataset(inputs)
    dataset = wsi.TileDataset(inputs, skip_errors=True, normalize="reinhard", min_tissue=0)
    assert list(dataset.errors) == ["missing"]
    assert "blank: no tile is selected" in caplog.text
    assert dataset.table()["slide"].tolist() == [item["slide"] for item in dataset] == ["b"] * 4


def test_dataset_imports_no_pytorch(manifest):
    code = "import pickle, sys; pickle.load(sys.stdin.buffer)[0]; print('torch' in sys.modules)"
    serialized = pickle.dumps(wsi.TileDataset(manifest))
    output = subprocess.check_output([sys.executable, "-c", code], input=serialized, cwd=ROOT)
    assert output.strip() == b"False"


@pytest.fixture
def http_server(manifest):
    """A server of the directory of `manifest` that requires the query sig=SECRET."""
    with serve_directory(manifest.parent, SignedUrlHandler) as server:
        yield server


@pytest.fixture
def s3_options(manifest, bucket):
    """The storage options without which s3://lab/d.tif cannot be read."""
    bucket.pipe_file("lab/d.tif", (manifest.parent / "two/a.tif").read_bytes())
    options = fsspec.config.conf["s3"]
    fsspec.config.conf["s3"] = {"endpoint_url": f"{options['endpoint_url']}/nowhere"}
    return options


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("start_method", "worker_count"), [("fork", 2), ("spawn", 1)])
def test_data_loader_workers_return_every_item(
    manifest, http_server, s3_options, tmp_path, start_method, worker_count
):
    data = pytest.importorskip("torch.utils.data")
    wsi.convert(manifest.parent / "b.tif", tmp_path / "c.ome.zarr")
    urls = [f"{http_server.url}/one/a.tif?sig=SECRET", "s3://lab/d.tif"]
    images = [*urls, manifest.parent / "b.tif", tmp_path / "c.ome.zarr"]
    cohort = pd.DataFrame({"image": images, "grade": [3, 4, 3, 5], "note": ["x", None, None, None]})
    dataset = wsi.TileDataset(
        cohort, size=40, mpp=1.3, label="grade", normalize="reinhard", storage_options=s3_options
    )
    # Reading first leaves open files, event loops and thread pools for a fork to inherit.
    expected = stack_images(dataset)
    order = np.random.default_rng(0).permutation(len(dataset)).tolist()
    options = {"num_workers": worker_count, "multiprocessing_context": start_method, "timeout": 120}
    loader = data.DataLoader(dataset, 7, sampler=order, **options)
    batches = list(loader)
    np.testing.assert_array_equal(np.concatenate([b["image"] for b in batches]), expected[order])
    labels = np.concatenate([batch["label"] for batch in batches])
    assert labels.tolist() == dataset.table()["label"][order].tolist()


def test_large_cohort_is_indexed_in_processes(manifest, http_server):
    urls = [f"{http_server.url}/{index}.tif?sig=SECRET" for index in range(17)]
    for index in range(len(urls)):
        (manifest.parent / f"{index}.tif").symlink_to("b.tif")
    dataset = wsi.TileDataset(urls, size=256, min_tissue=0.5, workers=2)
    expected = wsi.open_slide(manifest.parent / "b.tif").tiles(256, 0)[0]
    np.testing.assert_array_equal(stack_images(dataset), [expected] * len(urls))


def test_documented_example(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a.tif", "b.tif"]):
        write_small_slide(name, seed, side=500)
    result = doctest.testfile(str(ROOT / "docs/datasets.md"), module_relative=False)
    assert result.attempted and not result.failed


def test_map_tiles_and_embed_receive_the_same_tiles(he_slide, working_directory):
    def sample_pixels(rgb):
        return rgb[:, ::9, ::9].reshape(len(rgb), -1).astype(np.float32)

    roi = write_regions(working_directory / "regions.geojson", *REGIONS)
    options = {"roi": roi, "min_tissue": 0.5, "normalize": "reinhard"}
    dataset = wsi.TileDataset(he_slide, size=96, mpp=0.8, **options)
    wsi.embed(he_slide, "out", encoder=sample_pixels, tile_size=96, tile_mpp=0.8, **options)
    results = wsi.map_tiles(
        lambda tile: sample_pixels(tile.rgb[None])[0],
        he_slide,
        "out",
        size=96,
        mpp=0.8,
        name="pixels",
        **options,
    )
    columns = ["x", "y", "tile_x", "tile_y", "tissue_fraction", "region"]
    for name in "embeddings", "pixels":
        table = results["he"].table(name).sort_values(["y", "x"])
        assert table[columns].to_dict("records") == dataset.table()[columns].to_dict("records")
        vectors = results["he"].vectors(name)[table.index]
        np.testing.assert_array_equal(vectors, sample_pixels(stack_images(dataset)))


def test_dark_field_image_has_a_warning_and_cannot_be_embedded(working_directory, caplog):
    rgb = np.zeros((600, 600, 3), np.uint8)
    rgb[200:400, 200:400, 1] = np.random.default_rng(0).integers(100, 255, (200, 200))
    canvas.save_slide(path := working_directory / "dark.tif", rgb)
    wsi.TileDataset(path)
    assert "tissue mask is unreliable" in caplog.text
    results = wsi.embed(path, "out", encoder=lambda images: images.mean((1, 2)), workers=1)
    assert "fluorescence" in results.summary["error"][0]
