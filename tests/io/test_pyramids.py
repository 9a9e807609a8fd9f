import numpy as np
import pytest
import zarr

import wsi
from tests.helpers import read_all_files, write_small_slide
from wsi import storage
from wsi.io import omezarr


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_pyramid_replaces_one_of_another_version_and_size(tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(omezarr, "CHUNK_SIZE_PX", 16)
    monkeypatch.setattr(omezarr, "BLOCK_SIZE_PX", 32)
    url = scheme + (tmp_path / "a.zarr").as_posix()
    for version, shape in ("0.5", (130, 90)), ("0.4", (5, 70)):
        rgb = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
        omezarr.write_rgb(url, lambda box, rgb=rgb: rgb[box.slices], shape, (1, 1), version)
        group = zarr.open_group(storage.open_zarr_store(url), mode="r")
        np.testing.assert_array_equal(group["0"][:].transpose(1, 2, 0), rgb)
        means = rgb[:4, :64].reshape(4, 16, 4, 3).mean((0, 2)).T
        np.testing.assert_allclose(group["2"][:, 0, :16], means, atol=1)
        assert omezarr.get_pyramid_state(url) == "complete"
    assert storage.list_names(url) == {".zattrs", ".zgroup", *"0123"}


def test_overwriting_preserves_the_target_of_a_link_in_the_pyramid(tmp_path):
    source = write_small_slide(tmp_path / "slides/a.tif")
    wsi.convert(source, tmp_path / "a.zarr", workers=1)
    (tmp_path / "a.zarr/originals").symlink_to(source.parent)
    (tmp_path / "a.zarr/0/originals").symlink_to(source.parent)
    wsi.convert(source, tmp_path / "a.zarr", workers=1, overwrite=True)
    assert source.exists()


def test_slide_is_not_converted_onto_itself_through_a_link(tmp_path):
    source = wsi.convert(write_small_slide(tmp_path / "a.tif"), tmp_path / "a.zarr", workers=1)
    files = read_all_files(tmp_path / "a.zarr")
    (tmp_path / "link.zarr").symlink_to(source)
    with pytest.raises(wsi.UsageError, match="is the input"):
        wsi.convert(source, tmp_path / "link.zarr", overwrite=True)
    assert read_all_files(tmp_path / "a.zarr") == files
