from functools import partial

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray

import wsi
from tests.helpers import read_slide_table, write_regions
from wsi.errors import UsageError
from wsi.imaging import stains
from wsi.imaging.boxes import Box
from wsi.phantoms import canvas
from wsi.phantoms.vessels import generate_ring_phantom, generate_vessel_phantom
from wsi.vessels import clusters, instance_labels
from wsi.vessels.evidence import BODY, CONFIDENT_CORE, CORE, NEAR_STAIN, WALL


@pytest.fixture
def mvd_runner(tmp_path, client):
    """Return `measure_image` bound to the test's directory and client."""
    return partial(measure_image, tmp_path, client)


def measure_image(directory, client, rgb, name="a", **options):
    """Save `rgb` as a JPEG slide, and return its summary row and vessel table."""
    canvas.save_slide(directory / f"{name}.tif", rgb, quality=90)
    results = wsi.measure_mvd(
        directory / f"{name}.tif", directory / name, client=client, no_report=True, **options
    )
    assert not results.failed
    return results.summary.iloc[0], read_slide_table(directory / name, name, "vessels")


def restain_image(rgb, strength, glass):
    """Apply `stains.scale_stain_density` through a lookup table, which is faster."""
    return cv2.LUT(rgb, stains.scale_stain_density(np.arange(256)[:, None, None], strength, glass))


def render_dab_image(draw_stain, shape=(900, 900)):
    rng, dab = np.random.default_rng(0), np.zeros(shape, np.float32)
    hematoxylin = np.full(shape, 0.1, np.float32)
    canvas.scatter_nuclei(hematoxylin, 2000, 0.5, rng)
    draw_stain(dab)
    return canvas.render_rgb(
        [(hematoxylin * (dab == 0), stains.HEMATOXYLIN), (dab, stains.DAB)], rng
    )


def draw_ring(dab, x, y, radius, arc=(0, 1), width=4):
    canvas.draw_polyline(
        dab, canvas.create_ellipse(np.array([x, y]), (radius, radius), 0, arc), 1.0, width
    )


def test_phantom_count_density_and_coverage_match_ground_truth(study_directory, ihc_phantom):
    row = wsi.open_results(study_directory).summary.set_index("slide").loc["ihc"]
    assert row["stain"] == "double"
    assert row["n_vessels"] == pytest.approx(len(ihc_phantom.centers), rel=0.03)
    assert row["mvd_per_mm2"] == pytest.approx(
        len(ihc_phantom.centers) / ihc_phantom.tissue_mm2, rel=0.03
    )
    assert row["pericyte_coverage"] == pytest.approx(ihc_phantom.mature.mean(), abs=0.03)
    assert row["fold_mm2"] == row["blur_mm2"] == 0
    maps = xarray.open_zarr(study_directory / "ihc/mvd.zarr")
    assert float(maps["mvd_per_mm2"].mean()) == pytest.approx(row["mvd_per_mm2"], rel=0.07)
    assert float(maps["tissue_fraction"].sum()) * 0.075**2 == pytest.approx(
        row["tissue_mm2"], rel=0.01
    )
    assert float(maps["x"][0]) == 37.5
    assert 0 <= maps["p_angiogenesis"].min() < 0.5 < maps["p_angiogenesis"].max() <= 1


def test_touching_broken_and_branching_vessels_follow_counting_rules(mvd_runner):
    def draw_stain(dab):
        # Two touching vessels, one with wall gaps, and one with branches.
        draw_ring(dab, 150, 150, 20)
        draw_ring(dab, 192, 150, 20)
        draw_ring(dab, 450, 150, 24, (0.05, 0.5))
        draw_ring(dab, 450, 150, 24, (0.55, 1))
        for end in ((700, 100), (800, 130), (740, 250)):
            canvas.draw_polyline(dab, np.array([(740, 160), end]), 1.0, 8)
        # A vein that contains debris, and background stain.
        draw_ring(dab, 300, 550, 130)
        canvas.fill_polygon(dab, canvas.create_ellipse(np.array([300, 550]), (9, 9), 0), 1.0)
        canvas.fill_polygon(dab, canvas.create_ellipse(np.array([700, 600]), (90, 60), 0), 0.17)

    summary, vessel_table = mvd_runner(render_dab_image(draw_stain))
    vessel_table = vessel_table.sort_values("x")
    assert vessel_table["kind"].tolist() == ["microvessel"] * 2 + ["large"] + ["microvessel"] * 2
    assert (summary["n_vessels"], summary["n_vessels_unsplit"]) == (4, 3)
    assert summary["stain"] == "single"
    large = vessel_table.iloc[2]
    assert (large["x"], large["y"]) == pytest.approx((300, 550), abs=1)
    assert large["calibre_um"] == pytest.approx(132, rel=0.03)
    assert large["area_um2"] == pytest.approx(np.pi * 66.2**2, rel=0.03)
    assert large["perimeter_um"] == pytest.approx(np.pi * 132.5, rel=0.05)
    assert large["elongation"] == pytest.approx(1, abs=0.02)
    assert vessel_table["mature"].isna().all()
    assert pd.isna(summary["pericyte_coverage"])
    assert pd.isna(summary["hotspot_mvd_per_mm2"])


def test_count_map_and_hotspot_are_monotonic_in_vessel_count(mvd_runner, tmp_path):
    isolated = np.mgrid[60:900:150, 600:900:150].reshape(2, -1).T
    cluster = np.random.default_rng(0).permutation(np.mgrid[60:540:40, 60:540:40].reshape(2, -1).T)
    series, maps = [], []
    for count in (0, 40, 110, 144):
        rgb = generate_ring_phantom(np.vstack([isolated, cluster[:count]]), (900, 900)).rgb
        row, _ = mvd_runner(rgb, name := f"n{count}", hotspot_mm2=0.03)
        assert row["n_vessels"] == pytest.approx(len(isolated) + count, rel=0.03)
        assert row["n_hotspots"] == 3
        series.append(row[["mvd_per_mm2", "hotspot_mvd_per_mm2"]].to_numpy(float))
        maps.append(xarray.open_zarr(tmp_path / name / name / "mvd.zarr")["mvd_per_mm2"].values)
    assert (np.diff(series, axis=0) > 0).all()
    assert (np.diff(maps, axis=0) > -0.5).all()
    # Weidner's rule counts the whole cluster as one vessel.
    assert row["n_vessels_unsplit"] == len(isolated) + 1
    assert row["weidner_mvd_per_mm2"] < 0.2 * row["hotspot_mvd_per_mm2"]


@pytest.mark.parametrize("diameter_um", [8, 9, 12])
def test_cluster_of_small_rings_is_counted_or_flagged(mvd_runner, diameter_um):
    isolated = np.mgrid[30:400:60, 330:400:45].reshape(2, -1).T
    cluster = np.random.default_rng(1).permutation(np.mgrid[:8, :8].reshape(2, -1).T)
    rows = []
    for count in (8, 24, 44, 64):
        centers = np.vstack([isolated, 30 + 2 * diameter_um * cluster[:count]])
        rows.append(
            mvd_runner(generate_ring_phantom(centers, (400, 400), diameter_um).rgb, f"n{count}")[0]
        )
    assert pd.isna(rows[0]["needs_review"])
    assert pd.Series([row["mvd_per_mm2"] for row in rows]).dropna().is_monotonic_increasing
    if diameter_um < 11:
        assert pd.isna(rows[-1]["mvd_per_mm2"])
    else:
        assert rows[-1]["mvd_per_mm2"] == pytest.approx(len(centers) / 0.04, rel=0.05)


@pytest.mark.parametrize("diameter_um", [9, 10])
def test_unresolved_cluster_among_isolated_vessels_is_flagged(mvd_runner, diameter_um):
    cluster = 30 + 2 * diameter_um * np.mgrid[:12, :12].reshape(2, -1).T
    isolated = np.mgrid[400:1000:60, 30:1230:60].reshape(2, -1).T
    row, _ = mvd_runner(
        generate_ring_phantom(np.vstack([isolated, cluster]), (1260, 1260), diameter_um).rgb
    )
    assert "too fine" in row["needs_review"]


def test_uncertain_core_is_separate_only_if_isolated_or_hollow():
    image = np.zeros((40, 60), np.uint8)
    for top, uncertain_flags in ((2, BODY | CORE | WALL), (14, BODY | CORE)):
        image[top : top + 8, 2:30] = BODY | WALL | NEAR_STAIN
        image[top : top + 8, 2:12] |= CORE | CONFIDENT_CORE
        image[top + 2 : top + 6, 20:26] = uncertain_flags
    image[28:34, 2:8] = BODY | CORE | WALL
    labels = instance_labels.label_vessels(image).labels
    assert labels[5, 5] == labels[5, 22]
    assert len({0, labels[5, 5], labels[17, 5], labels[17, 22], labels[30, 5]}) == 5


def test_vein_wall_segments_merge_into_one_large_vessel(mvd_runner):
    rgb = render_dab_image(
        lambda dab: [draw_ring(dab, 450, 450, 120, (k / 3, k / 3 + 0.31)) for k in range(3)]
    )
    canvas.fill_polygon(
        lumen := np.zeros((900, 900), np.uint8), canvas.create_ellipse(450, (117, 117), 0), 1
    )
    rgb[lumen > 0] = canvas.GLASS
    assert mvd_runner(rgb)[1]["kind"].tolist() == ["large"]


def draw_cells(dab):
    for center in np.mgrid[100:800:22, 100:800:22].reshape(2, -1).T:
        jitter = np.random.default_rng(center).normal(0, 3, 3)
        canvas.fill_polygon(
            dab, canvas.create_ellipse(center + jitter[:2], (8, 6.5), jitter[2]), 0.9
        )


def draw_nuclei(dab):
    canvas.scatter_nuclei(dab, 500, 0.8, np.random.default_rng(1))


def draw_network(dab):
    for offset in range(60, 900, 150):
        dab[offset : offset + 8], dab[:, offset : offset + 8] = 0.9, 0.9


@pytest.mark.parametrize(
    ("draw_stain", "reason"),
    [(draw_cells, "cells"), (draw_nuclei, "nuclei"), (draw_network, "resolved")],
)
def test_flagged_stain_is_pooled_only_with_accept_stain(tmp_path, client, draw_stain, reason):
    canvas.save_slide(tmp_path / "a.tif", render_dab_image(draw_stain))
    (cohort := tmp_path / "cohort.csv").write_text("image,patient\na.tif,1\n")
    flagged, accepted = (
        wsi.measure_mvd(
            cohort, tmp_path / str(accept), accept_stain=accept, client=client, no_report=True
        )
        for accept in (False, True)
    )
    row = flagged.summary.iloc[0]
    assert reason in row["needs_review"]
    assert pd.isna(row["mvd_per_mm2"])
    assert pd.isna(flagged.patients["mvd_per_mm2"][0])
    assert accepted.patients["mvd_per_mm2"][0] == pytest.approx(row["suggested_mvd_per_mm2"])


def test_small_rings_and_long_strand_are_not_flagged(mvd_runner):
    positions = np.mgrid[30:600:50, 30:600:50].reshape(2, -1).T
    tiny, small = (
        generate_ring_phantom(positions, (600, 600), diameter).rgb for diameter in (7, 8)
    )
    strand = render_dab_image(
        lambda plane: canvas.draw_polyline(plane, np.array([(50, 90), (2350, 200)]), 1, 12),
        (300, 2400),
    )
    for name, rgb, count in (("tiny", tiny, 144), ("small", small, 144), ("strand", strand, 1)):
        summary, _ = mvd_runner(rgb, name)
        assert summary["n_vessels"] == count
        assert pd.isna(summary["needs_review"])


def test_ki67_is_flagged_and_cd31_is_accepted(data_directory, tmp_path, client):
    """Check the review flags on images that are not in the network's training data."""
    # The two excluded images have too few positive nuclei for the checks to apply.
    markers = (data_directory / "nuclei/ki67").glob("*/*.jpg")
    markers = [path for path in markers if path.stem not in ("799_2", "Lung1")]
    paths = [data_directory / "slides/acinar-cd31-field.jpg", *markers]
    results = wsi.measure_mvd(paths, tmp_path, mpp=0.25, client=client, no_report=True)
    rows = results.summary.set_index("slide")
    assert len(rows) == 8
    assert rows.index[rows["needs_review"].isna()].tolist() == ["acinar-cd31-field"]
    assert rows["n_vessels"]["acinar-cd31-field"] == pytest.approx(53, rel=0.15)
    assert set(rows["stain"]) == {"single"}


def test_dense_dab_is_single_stain_and_mixed_cohort_warns(tmp_path, client):
    single = generate_vessel_phantom(503, (600, 600), per_mm2=300, coverage=None).rgb
    dense = single.copy()
    # The scanned color of saturated DAB.
    dense[stains.compute_density(single, canvas.GLASS)[..., 2] > 0.65] = 95, 22, 26
    images = {
        "dense": dense,
        "single": single,
        "double": generate_vessel_phantom(503, (600, 600)).rgb,
    }
    results = wsi.measure_mvd(images, tmp_path, mpp=0.5, client=client, no_report=True)
    rows = results.summary.set_index("slide").loc[list(images)]
    assert rows["stain"].tolist() == ["single", "single", "double"]
    assert rows["n_vessels"]["dense"] == pytest.approx(rows["n_vessels"]["single"], abs=1)
    assert rows["warnings"].str.contains("mixes stain types").tolist() == [False, False, True]


@pytest.mark.parametrize(
    "name",
    [
        *("firm_share", "strong_share", "min_strong_um", "min_solid_strong_um", "min_lumen_share"),
        *("bridge_um", "min_lumen_um2", "lumen_valley", "solid_valley"),
    ],
)
def test_measure_mvd_rejects_removed_parameter(tmp_path, name):
    with pytest.raises(UsageError, match=f"unknown .*{name}"):
        wsi.measure_mvd(tmp_path / "a.tif", tmp_path / "out", **{name: 0.5})


def test_negative_control_has_no_vessels(mvd_runner):
    def draw_background(dab):
        dab += 0.06 * canvas.generate_smooth_noise(dab.shape, 9, np.random.default_rng(0)).clip(0)

    summary, _ = mvd_runner(render_dab_image(draw_background))
    assert (summary["n_vessels"], summary["suggested_mvd_per_mm2"]) == (0, 0)
    assert "negative control" in summary["needs_review"] and pd.isna(summary["mvd_per_mm2"])


@pytest.mark.parametrize(
    ("name", "cause"), [("CMU-1-Small-Region.svs", "H&E"), ("test3-TRITC.ndpi", "fluorescence")]
)
def test_unsupported_stain_error_names_stain_and_file(
    data_directory, tmp_path, client, name, cause
):
    (error,) = wsi.measure_mvd(
        data_directory / "formats" / name, tmp_path, client=client
    ).failed.values()
    assert cause in error
    assert name in error


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, client):
    rgb = generate_vessel_phantom(501, (2400, 2400), per_mm2=150, coverage=None).rgb
    return rgb, *measure_image(tmp_path_factory.mktemp("baseline"), client, rgb)


@pytest.mark.parametrize("artifact", ["blur_mm2", "fold_mm2"])
def test_artifacts_are_excluded_from_count_and_area(mvd_runner, baseline, artifact):
    rgb, baseline_summary, baseline_vessels = baseline
    rgb = rgb.copy()
    band = rgb[40:-40, 900:1260]
    band[:] = (
        cv2.GaussianBlur(band, (0, 0), 6)
        if artifact == "blur_mm2"
        else restain_image(band, 2.5, canvas.GLASS)
    )
    degraded, vessel_table = mvd_runner(rgb)
    assert degraded[artifact] == pytest.approx(1.16 * 0.18, rel=0.2)
    assert degraded["tissue_mm2"] + degraded[artifact] == pytest.approx(
        baseline_summary["tissue_mm2"], rel=0.02
    )
    assert (
        vessel_table["x"].between(960, 1200).sum()
        <= 0.25 * baseline_vessels["x"].between(960, 1200).sum()
    )
    assert degraded["mvd_per_mm2"] == pytest.approx(baseline_summary["mvd_per_mm2"], rel=0.08)


@pytest.mark.parametrize("real", [False, True])
def test_results_are_independent_of_tile_size(request, tmp_path, client, monkeypatch, real):
    options = {"client": client, "no_report": True}
    if real:
        path = request.getfixturevalue("data_directory") / "slides/kidney-cd34-20x.tif"
        cortex = shapely.box(15200, 2500, 19900, 4800)
        options["roi"] = write_regions(tmp_path / "roi.geojson", ("Cortex", cortex))
        options["exclude_glomeruli"] = True
    else:
        path = request.getfixturevalue("ihc_slide")
    large = wsi.measure_mvd(path, tmp_path / "2048", tile=2048, **options)
    monkeypatch.setattr("wsi.analyses.mvd.bands._BAND_PX", 1)
    small = wsi.measure_mvd(path, tmp_path / "512", tile=512, **options)
    assert large.summary["n_vessels"][0] > 300
    assert large.summary["n_hotspots"][0] > 0
    for name in ("vessels", "subimages", "hotspots"):
        pd.testing.assert_frame_equal(
            *(
                read_slide_table(tmp_path / tile_size, path.stem, name)
                for tile_size in ("512", "2048")
            ),
            check_exact=True,
        )
    xarray.testing.assert_equal(small[path.stem].map("mvd"), large[path.stem].map("mvd"))
    pd.testing.assert_frame_equal(small.summary, large.summary, check_exact=True)


def test_real_mvd_is_robust_to_stain_intensity(data_directory, mvd_runner):
    slide = wsi.open_slide(data_directory / "slides/kidney-cd34-20x.tif")
    rgb = slide.plane(0.5).read(Box(2600, 16000, 5000, 20000))
    rows = [
        mvd_runner(restain_image(rgb, strength, (250,) * 3), f"s{i}", exclude_glomeruli=True)[0]
        for i, strength in enumerate((1, 0.7, 1.3))
    ]
    assert rows[0]["n_tufts"] >= 3
    assert all(pd.isna(row["needs_review"]) and row["stain"] == "single" for row in rows)
    for row in rows[1:]:
        assert row["mvd_per_mm2"] == pytest.approx(rows[0]["mvd_per_mm2"], rel=0.04)
        assert row["area_fraction"] == pytest.approx(rows[0]["area_fraction"], rel=0.08)


def test_oversized_cluster_is_split_without_losing_pixels(monkeypatch):
    monkeypatch.setattr(clusters, "_MAX_BOX_PX", 2500)
    monkeypatch.setattr(clusters, "_LATTICE", 40)
    image = np.zeros((130, 130), np.uint8)
    image[::10] = image[:, ::10] = 3
    atlases = list(clusters.pack_atlases(clusters.encode_runs(image, 5, 7)))
    assert sum(len(atlas.frames) for atlas in atlases) == 16
    assert sum(int(atlas.image.sum()) for atlas in atlases) == image.sum()


def test_regions_exclude_holes_and_are_measured_per_class(ihc_slide, ihc_phantom, tmp_path, client):
    tumor = shapely.box(100, 100, 1900, 2900).difference(shapely.box(600, 600, 1400, 1400))
    stroma, necrosis = shapely.box(2000, 100, 3500, 2900), shapely.box(2000, 100, 3500, 900)
    roi = write_regions(
        tmp_path / "roi.geojson", ("Tumor", tumor), ("Stroma", stroma), ("Necrosis", necrosis)
    )
    results = wsi.measure_mvd(
        ihc_slide, tmp_path / "out", roi=roi, exclude_class="necrosis", client=client
    )
    assert pd.isna(results.summary["n_vessels"][0])
    for row, shape in zip(
        results.regions.to_dict("records"), (stroma.difference(necrosis), tumor), strict=True
    ):
        assert row["tissue_mm2"] == pytest.approx(shape.area / 4e6, rel=0.005)
        assert row["n_vessels"] == pytest.approx(
            shapely.contains_xy(shape, *ihc_phantom.centers.T).sum(), abs=4
        )
    vessel_table = read_slide_table(tmp_path / "out", "ihc", "vessels")
    assert vessel_table["id"].tolist() == list(range(1, len(vessel_table) + 1))
    counted = vessel_table[vessel_table["kind"] == "microvessel"].groupby("region").size()
    assert counted.tolist() == results.regions["n_vessels"].tolist()
    assert np.isnan(results["ihc"].map("mvd")["mvd_per_mm2"].sel(x=500, y=500, method="nearest"))
    tumor_results = wsi.measure_mvd(
        ihc_slide, tmp_path / "one", roi=roi, roi_class="Tumor", client=client, no_report=True
    )
    assert tumor_results.summary["n_vessels"][0] == results.regions["n_vessels"][1]


@pytest.mark.parametrize("fault", ["missing", "empty", "off the slide", "detections", "class"])
def test_invalid_region_file_fails_the_slide(ihc_slide, tmp_path, client, fault):
    directory, square = tmp_path / "regions", shapely.box(0, 0, 900, 900)
    directory.mkdir()
    shapes = {"empty": [], "off the slide": [("Tumor", shapely.box(9000, 0, 9900, 900))]}.get(
        fault, [("Tumor", square)]
    )
    write_regions(
        directory / ("other.geojson" if fault == "missing" else "ihc.geojson"),
        *shapes,
        object_type="detection" if fault == "detections" else "annotation",
    )
    results = wsi.measure_mvd(
        ihc_slide,
        tmp_path / "out",
        roi=directory,
        roi_class="Stroma" if fault == "class" else None,
        client=client,
    )
    assert "ihc.geojson" in results.failed["ihc"]
    assert not (tmp_path / "out/ihc/vessels.parquet").exists()


def test_patient_mvd_is_total_count_over_total_area(tmp_path, client):
    for name, side, density in (("a", 500, 300), ("b", 1000, 60)):
        canvas.save_slide(
            tmp_path / f"{name}.tif",
            generate_vessel_phantom(502, (side, side), per_mm2=density).rgb,
        )
    (tmp_path / "cohort.csv").write_text(
        "image,patient,status\na.tif,007,alive\nb.tif,007,alive\ngone.tif,007,\n"
    )
    results = wsi.measure_mvd(
        tmp_path / "cohort.csv", tmp_path / "out", client=client, no_report=True
    )
    (patient,) = results.patients.to_dict("records")
    assert (patient["patient"], patient["n_slides"], patient["n_slides_failed"]) == ("007", 2, 1)
    assert patient["mvd_per_mm2"] == pytest.approx(
        results.summary["n_vessels"].sum() / results.summary["tissue_mm2"].sum()
    )
    assert patient["mvd_per_mm2"] < 0.9 * results.summary["mvd_per_mm2"].mean()
    assert results.summary["meta_status"].tolist()[:2] == ["alive", "alive"]
