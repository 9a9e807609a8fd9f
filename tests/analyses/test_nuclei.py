"""Tests of `wsi.segment_nuclei` on slides: tiling, regions, maps and optional features."""

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
from scipy import ndimage
from scipy.spatial import distance
from skimage import feature

import wsi
from tests.helpers import match_by_iou, read_slide_table, write_regions, write_small_slide
from wsi.grading import haralick
from wsi.imaging import raster, stains
from wsi.imaging.boxes import Box
from wsi.phantoms import canvas

TYPES = ["epithelial", "inflammatory", "stromal"]


@pytest.fixture(scope="module")
def results_by_tiling(he_slide, tmp_path_factory, client):
    """Return the results of one slide with two regions and all features, at two tile sizes."""
    directory = tmp_path_factory.mktemp("tiled")
    regions = (
        ("Tumor", shapely.box(300, 300, 700, 900)),
        ("Stroma", shapely.box(700, 300, 1100, 900)),
    )
    options = {"roi": write_regions(directory / "roi.geojson", *regions), "client": client}
    options |= {"chromatin": True, "neighbourhood": True, "no_report": True}
    return [
        wsi.segment_nuclei(he_slide, directory / str(tile_size), tile=tile_size, **options)
        for tile_size in (2048, 384)
    ]


def read_sorted_nuclei(results):
    return results["he"].table("nuclei").sort_values("id", ignore_index=True)


def test_all_columns_are_independent_of_tile_size(results_by_tiling):
    large, small = (
        read_sorted_nuclei(results).drop(columns="geometry") for results in results_by_tiling
    )
    assert large["id"].tolist() == list(range(1, len(large) + 1))
    assert large.filter(regex="^(chromatin|p)_").notna().all(axis=None)
    pd.testing.assert_frame_equal(large, small)


def test_table_counts_match_regions_and_maps(results_by_tiling):
    nuclei = read_sorted_nuclei(results_by_tiling[0])
    rows = results_by_tiling[0].regions
    maps = results_by_tiling[0]["he"].map("nuclei")
    assert (nuclei["region"] == np.where(nuclei["x"] <= 700, "Tumor", "Stroma")).all()
    for name in TYPES:
        is_type = nuclei["cell_type"] == name
        counts = is_type.groupby(nuclei["region"]).sum()[rows["region"]].to_numpy()
        np.testing.assert_array_equal(rows[f"n_{name}"], counts)
        np.testing.assert_allclose(rows[f"{name}_per_mm2"], counts / rows["tissue_mm2"])
    cell = maps.sel(x=350, y=300, method="nearest")
    half_side_um = float(maps["x"][0])
    is_in_cell = (
        abs(nuclei[["x", "y"]] / 2 - np.array([cell["x"], cell["y"]])) < half_side_um
    ).all(axis=1)
    assert is_in_cell.sum() > 5
    assert float(cell["nuclei_per_mm2"]) == pytest.approx(
        is_in_cell.sum() / (2e-3 * half_side_um) ** 2
    )
    np.testing.assert_allclose(
        sum(maps[f"{name}_per_mm2"] for name in TYPES), maps["nuclei_per_mm2"], rtol=1e-5
    )


def test_neighborhoods_match_pairwise_distances(results_by_tiling):
    nuclei = read_sorted_nuclei(results_by_tiling[1])
    distances = distance.squareform(distance.pdist(nuclei[["x", "y"]] / 2))
    np.fill_diagonal(distances, np.inf)
    is_neighbor = distances <= 25
    np.testing.assert_allclose(nuclei["nearest_neighbour_um"], distances.min(1), rtol=1e-5)
    np.testing.assert_array_equal(nuclei["n_neighbours"], is_neighbor.sum(1))
    has_neighbors = is_neighbor.any(1)
    fractions = (is_neighbor @ (nuclei["cell_type"] == "epithelial").to_numpy(float))[
        has_neighbors
    ] / is_neighbor.sum(1)[has_neighbors]
    np.testing.assert_allclose(
        nuclei["neighbour_epithelial_share"][has_neighbors], fractions, rtol=1e-5
    )


def test_chromatin_features_match_scikit_image(results_by_tiling):
    slide, levels = results_by_tiling[0]["he"].slide, haralick.LEVELS
    unmixing = stains.build_unmixing_matrix(stains.HEMATOXYLIN, stains.EOSIN)[:, 0]
    densities = stains.compute_density(slide.plane().read(), slide.tissue.glass) @ unmixing
    for row in read_sorted_nuclei(results_by_tiling[0]).iloc[::60].itertuples():
        box = raster.compute_bounding_box(row.geometry) & Box.from_shape(densities.shape)
        inside, box_densities = raster.rasterize_geometry(row.geometry, box), densities[box.slices]
        gray_levels = (
            (box_densities * levels / (2 * box_densities[inside].mean()))
            .astype(int)
            .clip(0, levels - 1)
        )
        pairs = feature.graycomatrix(
            np.where(inside, gray_levels, levels), [1], [0, np.pi / 2], levels + 1, symmetric=True
        )
        matrix = pairs[:levels, :levels].sum(3, keepdims=True)
        expected = [feature.graycoprops(matrix, name).item() for name in ("contrast", "ASM")]
        assert [row.chromatin_contrast_energy, row.chromatin_energy] == pytest.approx(
            expected, rel=0.03
        )


def test_non_nuclear_dab_results_are_independent_of_tile_size(data_directory, tmp_path, client):
    slide = wsi.open_slide(data_directory / "slides/kidney-cd20-20x.tif")
    canvas.save_slide(
        tmp_path / "a.tif", slide.plane().read(Box(0, 0, 800, 800).translate(1984, 1104))
    )
    options = {"client": client, "no_report": True}
    large, small = (
        wsi.segment_nuclei(tmp_path / "a.tif", tmp_path / str(tile_size), tile=tile_size, **options)
        for tile_size in (2048, 256)
    )
    assert "outside nuclei" in large.summary["needs_review"][0]
    large_tile_x, small_tile_x = (
        sorted(results["a"].table("nuclei")["x"]) for results in (large, small)
    )
    assert len(large_tile_x) > 100
    assert large_tile_x == pytest.approx(small_tile_x)


@pytest.mark.parametrize("evidence", ["net", "stain"])
def test_outlines_are_independent_of_tile_size(data_directory, tmp_path, client, evidence):
    outlines = []
    for tile in (512, 2048):
        output_directory = tmp_path / str(tile)
        wsi.segment_nuclei(
            data_directory / "formats/instanseg-HE_example.tif",
            output_directory,
            tile=tile,
            evidence=evidence,
            client=client,
            no_report=True,
        )
        outlines.append(
            shapely.from_wkb(
                read_slide_table(output_directory, "instanseg-HE_example", "nuclei")["geometry"]
            )
        )
    best_ious, match_indices = match_by_iou(*outlines)
    assert len(outlines[0]) > 2000
    assert len(set(match_indices[best_ious > 0.9])) >= 0.999 * max(map(len, outlines))


@pytest.mark.parametrize("evidence", ["net", "stain"])
def test_glass_ink_and_dust_yield_no_nuclei(tmp_path, client, evidence):
    rng = np.random.default_rng(0)
    rgb = rng.normal(243, 1.5, (2000, 2000, 3)).astype(np.uint8)
    cv2.line(rgb, (200, 200), (1800, 500), (30, 60, 160), 220)
    for center in rng.integers(0, 2000, (60, 2)).tolist():
        cv2.circle(rgb, center, int(rng.integers(2, 12)), (70, 70, 70), -1)
    canvas.save_slide(tmp_path / "a.tif", cv2.blur(rgb, (3, 3)))
    summary = wsi.segment_nuclei(
        tmp_path / "a.tif", tmp_path / "out", evidence=evidence, client=client
    ).summary
    assert summary["n_nuclei"].tolist() == [0]
    assert "blank" in summary["warnings"][0]


def test_custom_segmenter_matches_untiled_labels(he_slide, tmp_path, client):
    def label_dark_blobs(rgb):
        return ndimage.label(ndimage.binary_opening(rgb[..., 0] < 90, iterations=3))[0]

    wsi.segment_nuclei(
        he_slide, tmp_path, segmenter=label_dark_blobs, tile=256, client=client, no_report=True
    )
    nuclei = read_slide_table(tmp_path, "he", "nuclei")
    expected_labels = label_dark_blobs(wsi.open_slide(he_slide).plane().read())
    assert len(nuclei) == expected_labels.max() > 500
    assert nuclei["area_um2"].sum() == pytest.approx((expected_labels > 0).sum() / 4, rel=0.05)


def test_job_file_selects_the_permissive_model_by_name(working_directory):
    write_small_slide("a.tif")
    job = 'command = "nuclei"\ninputs = "a.tif"\nout = "out"\nmodel = "nuclei-permissive"'
    (working_directory / "job.toml").write_text(job)
    (record,) = wsi.run("job.toml", no_report=True).records
    assert record.status == "done"
    assert record.recipe["nuclei_model"] == wsi.load_model("nuclei-permissive").digest
