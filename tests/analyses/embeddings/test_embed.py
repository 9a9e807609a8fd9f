"""`wsi embed` with ONNX files and callables."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from onnx import TensorProto
from PIL import Image

import wsi
from tests.analyses.embeddings.mean_encoder import write_encoder
from tests.helpers import (
    read_all_files,
    request_all_layers,
    save_corrections,
    write_regions,
    write_small_slide,
)
from tests.viewer.browser_session import run_viewer_in_thread
from wsi.io import parquet
from wsi.io.edits import Drawing

pytestmark = pytest.mark.usefixtures("slide_path")
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@pytest.fixture
def slide_path(working_directory):
    return write_small_slide("a.tif", side=600)


def compute_tile_means(table, size, mpp=0.5, **array_options):
    """Return the mean color of each tile of `table`, read through `slide.array`."""
    slide = wsi.open_slide("a.tif")
    rgb = slide.array(mpp, **array_options).to_numpy()
    corners = np.rint(table[["tile_y", "tile_x"]].to_numpy() * slide.mpp / mpp).astype(int)
    rgb = np.pad(rgb, ((0, size), (0, size), (0, 0)), constant_values=255)
    return np.array([rgb[y : y + size, x : x + size].mean((0, 1)) for y, x in corners])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (("n", 3, "y", "x"), TensorProto.FLOAT),
        ((5, 3, 64, 64), TensorProto.FLOAT),
        (("n", 32, 32, 3), TensorProto.FLOAT16),
        ((1, 3, 64, 64), TensorProto.UINT8),
        (("n", "y", "x", 3), TensorProto.UINT8),
    ],
)
def test_vector_of_each_tile_matches_its_pixels(shape, dtype):
    encoder = write_encoder(shape=shape, dtype=dtype)
    results = wsi.embed("a.tif", "out", encoder=encoder, tile_size=64, batch_size=8, no_report=True)
    table, vectors = results["a"].table("embeddings"), results["a"].vectors("embeddings")
    assert len(table) == results.summary["n_embeddings"][0] > 50
    assert vectors.dtype == np.float32
    colors = vectors if dtype == TensorProto.UINT8 else (vectors * STD + MEAN) * 255
    np.testing.assert_allclose(colors, compute_tile_means(table, 64), atol=0.3)


def test_command_writes_table_provenance_and_methods(cli_runner):
    arguments = "--encoder", write_encoder(dtype=TensorProto.UINT8), "--tile-size", 100
    process = cli_runner("embed", "a.tif", "-o", "out", *arguments, "--tile-mpp", 1)
    assert process.returncode == 0, process.stderr
    table = pd.read_parquet("out/a/embeddings.parquet")
    assert list(table)[:6] == ["x", "y", "tile_x", "tile_y", "tissue_fraction", "region"]
    np.testing.assert_allclose(
        table.filter(like="value_"), compute_tile_means(table, 100, 1), atol=0.01
    )
    provenance = parquet.read_provenance("out/a/embeddings.parquet")
    assert (provenance["encoder"], provenance["recipe"]["tile_mpp"]) == ("mean.onnx", 1)
    methods = wsi.open_results("out").records[0].methods
    assert "resampled to 1.0 µm" in methods
    assert "Tiles of 100 px with any tissue were encoded with mean.onnx" in methods


def test_job_file_runs_the_command():
    write_encoder()
    Path("job.toml").write_text('command="embed"\ninputs="a.tif"\nout="out"\nencoder="mean.onnx"')
    assert wsi.run("job.toml")["a"].vectors("embeddings").shape == (9, 3)


def test_regions_and_min_tissue_select_and_count_tiles():
    regions = ("Tumor", shapely.box(0, 0, 300, 600)), ("Stroma", shapely.box(300, 0, 480, 600))
    roi = write_regions(Path("a.geojson"), *regions)
    options = {"encoder": write_encoder(), "tile_size": 100, "roi": roi, "no_report": True}
    all_tiles = wsi.embed("a.tif", "all", **options)["a"].table("embeddings")
    results = wsi.embed("a.tif", "out", min_tissue=0.9, **options)
    table = results["a"].table("embeddings")
    assert 0 < len(table) == (all_tiles["tissue_fraction"] >= 0.9).sum() < len(all_tiles)
    assert (table["region"] == np.where(table["x"] < 300, "Tumor", "Stroma")).all()
    counts = results.regions.set_index("region")["n_embeddings"]
    assert counts.to_dict() == table["region"].value_counts().to_dict()


@pytest.mark.parametrize("method", ["macenko", "reinhard"])
def test_normalized_tiles_equal_those_of_slide_array(method):
    encoder = write_encoder(dtype=TensorProto.UINT8)
    results = wsi.embed("a.tif", "out", encoder=encoder, tile_size=200, normalize=method)
    table, vectors = results["a"].table("embeddings"), results["a"].vectors("embeddings")
    np.testing.assert_allclose(vectors, compute_tile_means(table, 200, normalize=method), atol=0.01)
    assert np.abs(vectors - compute_tile_means(table, 200)).max() > 2


def test_results_are_reused_until_the_weights_change():
    wsi.embed("a.tif", "out", encoder=write_encoder())
    stored_files = read_all_files("out/a")
    wsi.embed("a.tif", "out", encoder=write_encoder("renamed.onnx"), batch_size=4)
    assert read_all_files("out/a") == stored_files
    with pytest.raises(wsi.UsageError, match="encoder was"):
        wsi.embed("a.tif", "out", encoder=write_encoder(gain=2))


def test_failed_run_resumes_with_the_missing_tiles(monkeypatch):
    def encode_batch(rgb):
        with open("calls.log", "a") as log:
            log.write("." * len(rgb))
        if os.path.getsize("calls.log") > int(os.environ["MAX_TILE_COUNT"]):
            raise MemoryError
        return rgb.mean((1, 2))

    options = {"encoder": encode_batch, "tile_size": 40, "batch_size": 4, "no_report": True}
    monkeypatch.setenv("MAX_TILE_COUNT", "150")
    with pytest.raises(wsi.FunctionError, match="MemoryError"):
        wsi.embed("a.tif", "out", **options)
    Path("calls.log").unlink()
    table = wsi.embed("a.tif", "out", **options)["a"].table("embeddings")
    assert os.path.getsize("calls.log") < len(table) - 100
    np.testing.assert_allclose(table.filter(like="value_"), compute_tile_means(table, 40), 1e-5)


@pytest.mark.parametrize("is_callable", [False, True])
def test_blank_slide_has_the_same_columns_and_no_rows(is_callable):
    Image.new("RGB", (500, 500), "white").save("blank.png")
    encoder = (lambda rgb: rgb.mean((1, 2))) if is_callable else write_encoder()
    results = wsi.embed(["a.tif", "blank.png"], "out", encoder=encoder, mpp=0.5)
    assert results["blank"].vectors("embeddings").shape == (0, 3)
    assert list(results["blank"].table("embeddings")) == list(results["a"].table("embeddings"))


def test_upsampled_slide_gets_a_warning():
    results = wsi.embed("a.tif", "out", encoder=write_encoder(), tile_mpp=0.25, no_report=True)
    assert "upsampled from 0.5 to 0.25" in results.summary["warnings"][0]


def test_function_called_embed_keeps_its_name():
    def embed(tile):
        return tile.rgb.mean((0, 1))

    wsi.embed("a.tif", "out", encoder=write_encoder(dtype=TensorProto.UINT8))
    results = wsi.map_tiles(embed, "a.tif", "out", size=224)["a"]
    tables = (results.table(name).sort_values(["y", "x"]) for name in ("embed", "embeddings"))
    np.testing.assert_allclose(*(table.filter(like="value_") for table in tables), atol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": None}, "pass --encoder"),
        ({"encoder": "absent.onnx"}, "does not exist"),
        ({"encoder": "a.tif"}, "a.tif cannot be used"),
        ({"encoder": "nan.onnx"}, "NaN or infinity"),
        ({"encoder": "hf:name"}, "is not hf:OWNER/NAME"),
        ({"encoder": "."}, "no config.json"),
        ({"tile_size": 0}, "tile_size"),
        ({"tile_mpp": 0}, "tile_mpp"),
        ({"min_tissue": 50}, "min_tissue"),
        ({"normalize": "vahadane"}, "normalize"),
        ({"device": "cuda"}, "lists no visible GPU"),
    ],
)
def test_invalid_option_is_refused_before_any_output(options, message, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_encoder("nan.onnx", gain=np.nan)
    with pytest.raises(wsi.UsageError, match=message):
        wsi.embed("a.tif", "out", **{"encoder": write_encoder()} | options)
    assert not Path("out").exists()


def test_gpu_that_onnxruntime_cannot_use_is_reported(mock_gpus, caplog):
    results = wsi.embed("a.tif", "out", encoder=write_encoder(), no_report=True)
    assert results.summary["n_embeddings"][0] == 9
    assert "onnxruntime-gpu" in caplog.text
    with pytest.raises(wsi.UsageError, match="onnxruntime-gpu"):
        wsi.embed("a.tif", "out", encoder="mean.onnx", device="cuda")


def test_cluster_worker_without_cuda_uses_its_cpu(client):
    results = wsi.embed("a.tif", "out", encoder=write_encoder(), client=client, no_report=True)
    assert results.summary["n_embeddings"][0] == 9


def test_slides_encoder_and_results_may_be_in_a_bucket(bucket):
    options = {"tile_size": 50, "batch_size": 8, "no_report": True}
    expected = wsi.embed("a.tif", "out", encoder=write_encoder(), **options)["a"]
    bucket.put(["a.tif", "mean.onnx"], "lab/")
    results = wsi.embed("s3://lab/a.tif", "s3://lab/out", encoder="s3://lab/mean.onnx", **options)
    assert results["a"].table("embeddings").equals(expected.table("embeddings"))


def test_region_drawn_in_the_viewer_applies_to_the_next_run():
    before = wsi.embed("a.tif", "out", encoder=write_encoder(), tile_size=100).summary
    save_corrections("out", "a", Drawing(points=[(0, 0), (600, 0), (600, 300), (0, 300)]))
    wsi.review("out")
    after = wsi.embed("a.tif", "out", encoder="mean.onnx", tile_size=100).summary
    assert 0 < after["n_embeddings"][0] < before["n_embeddings"][0]


def test_viewer_serves_a_study_with_embeddings():
    wsi.embed("a.tif", "out", encoder=write_encoder())
    with run_viewer_in_thread("out") as url:
        assert list(request_all_layers(url)) == ["a"]
