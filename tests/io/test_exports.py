"""Result files and exports, read back with the libraries of their formats."""

import gzip
import json
import shutil
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pydantic_zarr.v2
import pytest
import shapely
import zarr
from distributed import get_task_stream
from ome_zarr_models import v04, v05

import wsi
from tests.helpers import read_slide_table

# Recent pydantic needs an explicit namespace to resolve the forward references of the 0.4 models.
for model in (v04.Image, v04.ImageLabel):
    model.model_rebuild(_types_namespace=vars(pydantic_zarr.v2))


def test_geoparquet_opens_in_geopandas(study_directory):
    for path in ("he/nuclei.parquet", "ihc/vessels.parquet"):
        frame = geopandas.read_parquet(study_directory / path)
        assert frame.is_valid.all()
        np.testing.assert_allclose(frame.area.sum() / 4, frame["area_um2"].sum(), rtol=0.02)


def test_geojson_export_has_qupath_properties(output_directory):
    assert len(wsi.export(output_directory, "geojson")) == 3
    stored_table = read_slide_table(output_directory, "ihc", "vessels")
    features = json.loads(
        gzip.decompress((output_directory / "ihc/export/vessels.geojson.gz").read_bytes())
    )["features"]
    assert len(features) == len(stored_table)
    properties = features[5]["properties"]
    assert (properties["objectType"], properties["classification"]["name"]) == (
        "detection",
        "microvessel",
    )
    assert properties["measurements"]["area_um2"] == stored_table["area_um2"][5]
    assert shapely.geometry.shape(features[5]["geometry"]).equals_exact(
        shapely.from_wkb(stored_table["geometry"][5]), 0.01
    )


@pytest.mark.parametrize("options", [{}, {"gzip": False}, {"format": "csv"}])
def test_distributed_export_equals_local_export(output_directory, client, monkeypatch, options):
    path = output_directory / "he/nuclei.parquet"
    rows = pq.read_table(path)
    expected = {url: Path(url).read_bytes() for url in wsi.export(output_directory, **options)}
    pq.write_table(rows, path, row_group_size=len(rows) // 30)
    monkeypatch.setattr("wsi.results.exports.workload._CHUNK_BYTES", rows.nbytes // 10)
    shutil.rmtree(output_directory / "he/export")
    with get_task_stream(client) as task_stream:
        assert wsi.export(output_directory, client=client, **options) == list(expected)
    assert sum(task["key"][0].startswith("map_batches") for task in task_stream.data) >= 8
    for url, content in expected.items():
        decompress = gzip.decompress if url.endswith(".gz") else bytes
        parse = bytes if url.endswith(".csv") else json.loads
        assert parse(decompress(Path(url).read_bytes())) == parse(decompress(content))
    assert not list((output_directory / ".wsi/parts").rglob("0000*"))


def test_distributed_export_error_names_corrupt_file(output_directory, client):
    path = output_directory / "he/nuclei.parquet"
    path.write_bytes(bytes(4000) + path.read_bytes()[4000:])
    with pytest.raises(wsi.RunStopped, match=r"nuclei\.parquet"):
        wsi.export(output_directory, client=client)
    assert not (output_directory / "he/export").exists()


def test_anndata_export_matches_stored_table(output_directory):
    anndata = pytest.importorskip("anndata", reason='needs the "scverse" extra')
    wsi.export(output_directory, "anndata")
    data = anndata.read_h5ad(output_directory / "he/export/nuclei.h5ad")
    stored_table = read_slide_table(output_directory, "he", "nuclei").sort_values("id")
    assert data.obs_names.tolist() == [f"he:{number}" for number in stored_table["id"]]
    assert data.obs["cell_type"].tolist() == stored_table["cell_type"].tolist()
    np.testing.assert_array_equal(data.to_df()["area_um2"], stored_table["area_um2"])
    np.testing.assert_array_equal(data.obsm["spatial"], stored_table[["x", "y"]])
    assert np.isfinite(data.X).all()
    vessels = anndata.read_h5ad(output_directory / "ihc/export/vessels.h5ad")
    assert len(vessels) == len(read_slide_table(output_directory, "ihc", "vessels"))


def test_spatialdata_export_matches_stored_table(output_directory):
    spatialdata = pytest.importorskip("spatialdata", reason='needs the "scverse" extra')
    wsi.export(output_directory, "spatialdata")
    data = spatialdata.read_zarr(output_directory / "he/export/spatialdata.zarr")
    assert len(data["nuclei"]) == len(read_slide_table(output_directory, "he", "nuclei"))
    areas = spatialdata.get_values(
        "area_um2", sdata=data, element_name="nuclei", table_name="nuclei_table"
    )
    np.testing.assert_allclose(data["nuclei"].area / 4, areas["area_um2"], rtol=1e-4)
    hotspots = spatialdata.read_zarr(output_directory / "ihc/export/spatialdata.zarr")["hotspots"]
    np.testing.assert_allclose(
        hotspots["radius"] / 2, read_slide_table(output_directory, "ihc", "hotspots")["radius_um"]
    )


def test_csv_export_matches_stored_table(output_directory):
    wsi.export(output_directory, "csv")
    expected = read_slide_table(output_directory, "he", "nuclei").drop(columns="geometry")
    exported_table = pd.read_csv(output_directory / "he/export/nuclei.csv")
    assert list(exported_table) == list(expected)
    nonempty_tables = (frame.dropna(axis=1, how="all") for frame in (exported_table, expected))
    pd.testing.assert_frame_equal(*nonempty_tables, check_dtype=False, rtol=1e-5)


@pytest.mark.parametrize(("version", "models"), [("0.4", v04), ("0.5", v05)])
def test_ome_zarr_labels_and_maps_are_valid_and_aligned(output_directory, version, models):
    for url in wsi.export(output_directory, "ome-zarr", ome_version=version):
        (models.Image if "mvd" in url or ".map." in url else models.ImageLabel).from_zarr(
            zarr.open_group(url, mode="r")
        )
    labels = zarr.open_group(output_directory / "he/export/nuclei.ome.zarr", mode="r")
    nuclei = read_slide_table(output_directory, "he", "nuclei")
    assert labels["0"].shape == (1300, 1500)
    for level in (0, 1):
        center_labels = labels[str(level)][:][
            *(nuclei[["y", "x"]].to_numpy().T / 2**level).astype(int)
        ]
        assert (center_labels == nuclei.index + 1).mean() > 0.99


@pytest.mark.parametrize(("version", "models"), [("0.4", v04), ("0.5", v05)])
def test_convert_round_trip_is_lossless(ihc_slide, tmp_path, version, models):
    converted_slide = wsi.open_slide(
        wsi.convert(ihc_slide, tmp_path / "a.ome.zarr", ome_version=version)
    )
    original = wsi.open_slide(ihc_slide)
    models.Image.from_zarr(zarr.open_group(converted_slide.url, mode="r"))
    assert (converted_slide.name, converted_slide.mpp, converted_slide.info()["levels"]) == (
        "a",
        0.5,
        3,
    )
    assert converted_slide.array().equals(original.array())
    means = original.plane().read().reshape(375, 8, 450, 8, 3).mean((1, 3))
    assert abs(converted_slide.plane(4.0).read() - means).max() < 2
    with pytest.raises(wsi.UsageError, match="exists"):
        wsi.convert(ihc_slide, tmp_path / "a.ome.zarr")
