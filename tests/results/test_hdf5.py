"""`wsi export --format trident` and `stamp`."""

import tracemalloc
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from onnx import TensorProto
from PIL import Image

import wsi
from tests.analyses.embeddings.mean_encoder import write_encoder
from tests.helpers import write_small_slide
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.results.exports import hdf5

pytestmark = pytest.mark.usefixtures("working_directory")
SOURCE_MPP = 0.2525
TABLE = hdf5.VectorTable("a", "a.parquet", 0, [], "model.onnx", 224, 0.5, (0.3, 0.25), (9, 9))


@pytest.fixture(scope="module")
def pixels():
    return generate_prostate_phantom("3", (500, 760), 0)


@pytest.fixture
def embed_slides(pixels, client):
    """A function that embeds each tile as its mean color."""
    for name, rgb in ("a.png", pixels), ("b.1.png", pixels[::-1]):
        Image.fromarray(rgb).save(name, compress_level=0)

    def run_embedding(out="out", gain=1, **options):
        encoder = write_encoder(dtype=TensorProto.UINT8, gain=gain)
        options |= {"tile_size": 64, "mpp": SOURCE_MPP, "no_report": True, "client": client}
        return wsi.embed(["a.png", "b.1.png"], out, encoder=encoder, **options)

    return run_embedding


def assert_vectors_match_pixels(vectors, origins, side, pixels):
    """Check the vectors of the tiles that lie inside `pixels`, at the x, y `origins`."""
    is_inside = (origins + side <= pixels.shape[1::-1]).all(axis=1)
    means = [pixels[y : y + side, x : x + side].mean((0, 1)) for x, y in origins[is_inside]]
    assert len(means) > 10
    np.testing.assert_allclose(vectors[is_inside], means, atol=1)


def test_trident_file_locates_tiles_in_full_resolution_pixels(cli_runner, embed_slides, pixels):
    results = embed_slides()
    process = cli_runner("export", "out", "--format", "trident")
    directory = Path("out/export/embeddings.trident").resolve()
    assert process.stdout.split() == [f"{directory}/a.h5", f"{directory}/b.1.h5"], process.stderr
    with h5py.File(directory / "a.h5") as file:
        features, coords = file["features"][:], file["coords"][:]
        attributes = dict(file["coords"].attrs)
        assert dict(file["features"].attrs) == {"name": "a", "encoder": "mean.onnx"}
    assert (features.dtype, coords.dtype) == (np.float32, np.int64)
    np.testing.assert_array_equal(features, results["a"].vectors("embeddings"))
    assert attributes == {
        "name": "a",
        "patch_size": 64,
        "patch_size_level0": 126,
        "level0_magnification": pytest.approx(39.604, abs=1e-3),
        "target_magnification": 20,
        "overlap": 0,
        "level0_width": 760,
        "level0_height": 500,
    }
    assert_vectors_match_pixels(features, coords, attributes["patch_size_level0"], pixels)
    assert len(np.unique(coords // attributes["patch_size_level0"], axis=0)) == len(coords)


def test_stamp_file_locates_tiles_in_micrometers(embed_slides, pixels, client):
    embed_slides()
    with h5py.File(wsi.export("out", "stamp", client=client)[0]) as file:
        features, coords, attributes = file["feats"][:], file["coords"][:], dict(file.attrs)
    assert attributes == {
        "stamp_version": "2.1.0",
        "extractor": "mean.onnx",
        "feat_type": "tile",
        "unit": "um",
        "tile_size_um": 32,
        "tile_size_px": 64,
    }
    np.testing.assert_allclose(coords / 32, np.rint(coords / 32), atol=1e-4)
    origins = np.rint(coords / SOURCE_MPP).astype(int)
    assert_vectors_match_pixels(features, origins, round(32 / SOURCE_MPP), pixels)


def test_study_in_a_bucket_exports_the_same_file(embed_slides, bucket):
    embed_slides()
    embed_slides("s3://lab/out")
    url = wsi.export("s3://lab/out", "trident")[0]
    assert url == "s3://lab/out/export/embeddings.trident/a.h5"
    assert bucket.cat_file(url) == Path(wsi.export("out", "trident")[0]).read_bytes()


def test_users_file_is_preserved(embed_slides):
    embed_slides()
    (path := Path("out/export/embeddings.stamp/a.h5")).parent.mkdir(parents=True)
    path.write_text("user content")
    for _ in range(2):
        assert [Path(url).name for url in wsi.export("out", "stamp")] == ["a.new.h5", "b.1.h5"]
    assert path.read_text() == "user content"


def test_study_without_embeddings_is_rejected():
    wsi.segment_nuclei(write_small_slide("a.tif"), "out", no_report=True)
    with pytest.raises(wsi.UsageError, match="has no embeddings"):
        wsi.export("out", "trident")


def write_table(row_count, vector_length):
    columns = [f"value_{i}" for i in range(vector_length)]
    values = np.arange(row_count, dtype=np.float32)
    arrays = {name: values + index for index, name in enumerate(columns)}
    table = pa.table({"tile_x": values * 100, "tile_y": values * 200} | arrays)
    pq.write_table(table, TABLE.url, row_group_size=1000)
    return replace(TABLE, row_count=row_count, vector_columns=columns)


def test_vectors_are_streamed_by_row_group():
    table = write_table(20_500, 64)
    tracemalloc.start()
    hdf5.write_stamp(replace(table, encoder="hf:paige-ai/Virchow"), Path("a.h5"))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    with h5py.File("a.h5") as file:
        assert peak_bytes < file["feats"].nbytes / 2
        np.testing.assert_array_equal(file["feats"], np.add.outer(range(20_500), range(64)))
        assert file["coords"][1].tolist() == [100 * 0.25, 200 * 0.3]
        assert file.attrs["extractor"] == "virchow-full"


def test_trident_tiles_of_anisotropic_pixels_are_in_separate_grid_cells():
    hdf5.write_trident(write_table(1, 5), Path("a.h5"))
    with h5py.File("a.h5") as file:
        assert file["coords"].attrs["patch_size_level0"] == int(224 * 0.5 / 0.3)


def test_slide_without_tiles_follows_each_tool():
    table = write_table(0, 5)
    hdf5.write_trident(table, Path("trident.h5"))
    with h5py.File("trident.h5") as file:
        assert (file["features"].shape, file["coords"].shape) == ((0, 5), (0, 2))
    hdf5.write_stamp(table, Path("stamp.h5"))
    assert not Path("stamp.h5").exists()


def test_files_are_removed_with_their_results(embed_slides, client):
    def list_files():
        return sorted(path.name for path in Path("out/export").rglob("*.h5"))

    embed_slides()
    wsi.export("out", "trident")
    wsi.export("out", "stamp")
    wsi.segment_nuclei("a.png", "out", mpp=SOURCE_MPP, no_report=True, client=client)
    wsi.forget("out", ["b.1"])
    assert list_files() == ["a.h5", "a.h5"]
    embed_slides(gain=2, overwrite=True)
    assert list_files() == []
