import numpy as np
import pytest
import xarray
import zarr

from wsi.io import maps


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (1030, 2049)])
def test_written_maps_equal_those_that_zarr_and_xarray_read(tmp_path, shape):
    values = np.random.default_rng(0).random(shape, np.float32)
    values[0, 0] = np.nan
    y, x = np.arange(shape[0]) * 7.5, np.arange(shape[1]) * 2.5
    url = str(tmp_path / "map.zarr")
    maps.write_maps(url, {"density": values}, y, x, {"source": "µ.svs"})
    dataset = xarray.open_zarr(url)
    assert (dataset["density"].dims, dataset.attrs) == (("y", "x"), {"source": "µ.svs"})
    assert dataset["x"].attrs == {"units": "µm"}
    for name, expected in {"density": values, "y": y, "x": x}.items():
        for actual in dataset[name], zarr.open_array(f"{url}/{name}")[:], maps.read_maps(url)[name]:
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", ">f4", "c8", "U3"])
def test_map_written_in_chunks_equals_that_which_xarray_reads(tmp_path, dtype):
    values = np.random.default_rng(0).integers(0, 3, (7, 10, 2)).astype(dtype)
    url, layout = str(tmp_path / "a.zarr"), maps.MapLayout(values.shape, values.dtype, (4, 4, 2))
    array = maps.create_maps(url, {"a": layout}, np.arange(7), np.arange(10), {}, 2)["a"]
    array[:4, :] = values[:4]
    array[4:, 8:] = values[4:, 8:]
    values[4:, :8] = np.nan if values.dtype.kind == "f" else np.zeros((), dtype)
    actual = xarray.open_zarr(url)["a"]
    assert actual.dims == ("y", "x", "c")
    np.testing.assert_array_equal(actual, values)
    np.testing.assert_array_equal(array[1:4, 3:9], values[1:4, 3:9])
    with pytest.raises(FileNotFoundError):
        array[()]
