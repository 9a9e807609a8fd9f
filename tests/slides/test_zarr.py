"""Tests of the Zarr view of a slide, of the OME-Zarr reader, and of reading over HTTP."""

import pickle
import shutil
from contextlib import ExitStack
from pathlib import Path

import dask.array
import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal
from ome_zarr_models.v05.image import Image

import wsi
from tests.servers import FileHandler, serve_directory
from tests.slides import slide_files as files
from tests.slides.slide_files import FIELD
from wsi import storage
from wsi.slides.readers import formats


@pytest.fixture
def svs_path(tmp_path):
    return files.write_svs(tmp_path / "a.svs")


def test_zarr_view_is_valid_ome_zarr(svs_path):
    group = pickle.loads(pickle.dumps(wsi.open_slide(svs_path).zarr()))
    datasets = Image.from_zarr(group).attributes.ome.multiscales[0].datasets
    assert [dataset.coordinateTransformations[0].scale[1] for dataset in datasets] == [0.5, 1, 2]
    assert sorted(group.array_keys()) == ["0", "1", "2"]
    for level in range(3):
        expected = np.moveaxis(tifffile.imread(svs_path, level=level), 2, 0)
        assert_array_equal(group[str(level)][:], expected)
    assert_array_equal(group["0"][1, 500:700:3, -77:], FIELD[500:700:3, -77:, 1])
    assert_array_equal(dask.array.from_zarr(group["0"])[2], FIELD[..., 2])
    with pytest.raises(ValueError, match="read-only"):
        group["0"][0, 0, 0] = 0


def test_zarr_view_decodes_only_requested_chunks(svs_path):
    with tifffile.TiffFile(svs_path) as tiff, svs_path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[-1])
        file.write(bytes(50))
    full_level = wsi.open_slide(svs_path).zarr()["0"]
    assert_array_equal(full_level[0, :500, :500], FIELD[:500, :500, 0])
    with pytest.raises(wsi.SlideError, match="corrupt"):
        full_level[:]


def test_zarr_view_of_ome_zarr_does_not_deadlock(tmp_path):
    rgb = np.tile(FIELD, (1, 20, 1))[:600]
    slide = wsi.open_slide(files.write_zarr(tmp_path / "a.zarr", ("", rgb, 0.5), chunk=512))
    with zarr.config.set({"async.concurrency": 100}):
        assert_array_equal(slide.zarr()["0"][0], rgb[..., 0])


def test_blank_slide_has_no_tiles(tmp_path):
    path = files.write_pyramid(tmp_path / "a.tif", np.full_like(FIELD, 243))
    assert wsi.open_slide(path).tiles(100, 2).to_numpy().shape == (0, 104, 104, 3)


def remove_files(directory, pattern):
    chunks = list(directory.glob(pattern))
    assert chunks
    for chunk in chunks:
        chunk.unlink()


def test_converted_pyramid_requires_every_chunk(svs_path, tmp_path):
    original = Path(wsi.convert(svs_path, tmp_path / "a.ome.zarr"))
    copy = tmp_path / "copy.ome.zarr"
    shutil.copytree(original, copy)
    remove_files(copy, "0/1/0/0")
    partial_copy = wsi.open_slide(copy)
    with pytest.raises(wsi.SlideError, match="incomplete: a chunk at x=0, y=0"):
        partial_copy.plane().read()
    shutil.copy(original / "0/1/0/0", copy / "0/1/0/0")
    assert_array_equal(partial_copy.plane().read(), FIELD)
    assert wsi.open_slide(copy).identity != partial_copy.identity


@pytest.fixture
def pyramid_path(tmp_path):
    return files.write_zarr(tmp_path / "a.zarr", ("", FIELD, 0.5))


@pytest.mark.parametrize("pattern", ["0/0/0.*.0.2.3", "0/0/0.1.0.2.3", "0/1/.zarray"])
def test_missing_tissue_chunk_raises_error(pyramid_path, pattern):
    remove_files(pyramid_path, pattern)
    with pytest.raises(wsi.SlideError, match="incomplete"):
        wsi.open_slide(pyramid_path).plane().read()


def test_missing_background_and_reduced_chunks_are_filled(pyramid_path):
    remove_files(pyramid_path, "0/0/0.*.0.*.0")
    remove_files(pyramid_path, "0/[12]/0.*.0.1.1")
    slide = wsi.open_slide(pyramid_path)
    rgb = slide.plane().read()
    assert (rgb[:, :128] == 255).all()
    assert_array_equal(rgb[:, 128:], FIELD[:, 128:])
    assert (
        abs(slide.zarr()["2"][0] - files.downsample_image(FIELD, 4)[..., 0].astype(int))[
            :, 32:
        ].max()
        <= 1
    )


class NoRangeHandler(FileHandler):
    """Ignores Range headers and denies directory listings."""

    def get_error_status(self):
        del self.headers["Range"]
        return 403 if Path(self.translate_path(self.path)).is_dir() else None


class AuthenticatedHandler(FileHandler):
    """Requires the right Key header, and has no directory listings."""

    def get_error_status(self):
        if self.headers.get("Key") != "SECRET":
            return 403
        return None if Path(self.translate_path(self.path)).is_file() else 404


@pytest.fixture
def server_factory(tmp_path):
    """A function that serves `tmp_path` with a handler, and returns the URL."""
    with ExitStack() as stack:
        yield lambda handler: stack.enter_context(serve_directory(tmp_path, handler)).url


def test_ome_zarr_opens_without_directory_listing(server_factory, tmp_path):
    files.write_zarr(
        tmp_path / "a.zarr", ("a", FIELD, 0.5), ("b", files.SECOND_FIELD, 0.5), chunk=512
    )
    url = f"{server_factory(NoRangeHandler)}/a.zarr"
    assert formats.list_scene_names(url) == ["a", "b"]
    assert_array_equal(wsi.open_slide(url, scene="a").plane().read(), FIELD)


def test_open_slide_reports_server_without_range_support(server_factory, svs_path):
    with pytest.raises(wsi.SlideError, match="ignores Range"):
        wsi.open_slide(f"{server_factory(NoRangeHandler)}/a.svs")


WRITERS = {
    "a.svs": files.write_svs,
    "a.zarr": lambda path: files.write_zarr(path, ("", FIELD, 0.5), chunk=512),
    "a.scn": lambda path: files.write_scn(path, 512, 256),
}


@pytest.mark.parametrize("name", WRITERS)
def test_storage_options_are_pickled_but_not_printed(server_factory, tmp_path, name):
    WRITERS[name](tmp_path / name)
    server = server_factory(AuthenticatedHandler)
    url, options = f"{server}/{name}", {server: {"headers": {"Key": "SECRET"}}}
    with storage.use_storage_options(options):
        context_slide = wsi.open_slide(url)
    for slide in (context_slide, wsi.open_slide(url, storage_options=options)):
        assert "SECRET" not in repr(slide) + repr(slide.plane()) + repr(slide.zarr())
        assert_array_equal(pickle.loads(pickle.dumps(slide)).array(), FIELD)
    with pytest.raises(wsi.SlideError, match="403"):
        wsi.open_slide(url)
