"""MVD on defocused and unstained tissue."""

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely

import wsi
from tests.helpers import read_slide_table, write_regions
from wsi.imaging import focus
from wsi.imaging.boxes import Box
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma
from wsi.phantoms.vessels import generate_ring_phantom
from wsi.vessels import defocus


def blur_image(rgb, sigma_um):
    return cv2.GaussianBlur(rgb, (0, 0), sigma_um / canvas.MPP)


def measure_images(images, **options):
    return wsi.measure_mvd(images, "out", mpp=canvas.MPP, no_report=True, **options)


@pytest.fixture(scope="module")
def kidney(data_directory):
    slide = wsi.open_slide(data_directory / "slides/kidney-cd34-20x.tif")
    return slide.plane().read(Box(2500, 7900, 3780, 9180))


def test_mild_blur_is_compensated_and_heavy_blur_is_flagged(kidney, working_directory):
    images = {"sharp": kidney} | {
        f"s{s * 100:.0f}": blur_image(kidney, s) for s in (0.75, 1, 1.5, 3)
    }
    rows = measure_images(images).summary.set_index("slide")
    sharp, mild = rows.loc["sharp"], rows.loc[["s75", "s100"]]
    # The field has 90 vessels, so its count is noisier than that of a slide.
    assert mild["mvd_per_mm2"].tolist() == pytest.approx([sharp["mvd_per_mm2"]] * 2, rel=0.08)
    assert mild["area_fraction"].tolist() == pytest.approx([sharp["area_fraction"]] * 2, rel=0.08)
    for name in ("s150", "s300"):
        assert "out of focus" in rows.loc[name, "needs_review"]
        assert pd.isna(rows.loc[name, "mvd_per_mm2"])


def test_only_the_blurred_region_is_flagged(kidney, working_directory):
    roi = write_regions(
        working_directory / "a.geojson",
        ("Sharp", shapely.box(0, 0, 1280, 1280)),
        ("Soft", shapely.box(1280, 0, 2560, 1280)),
    )
    rgb = np.hstack([kidney, blur_image(kidney, 0.8)[:, ::-1]])
    reasons = measure_images({"a": rgb}, roi=roi).regions.set_index("region")["needs_review"]
    assert reasons["Sharp"] is None and "out of focus" in reasons["Soft"]


def test_compensation_is_independent_of_tile_size(kidney, working_directory):
    canvas.save_slide("a.tif", blur_image(kidney, 0.9)[:1101, :903], quality=95)
    summaries = [
        wsi.measure_mvd("a.tif", str(tile), tile=tile, no_report=True).summary
        for tile in (150, 2048)
    ]
    pd.testing.assert_frame_equal(*summaries, check_exact=True)
    tables = [read_slide_table(out, "a", "vessels") for out in ("150", "2048")]
    assert len(tables[0]) > 30
    pd.testing.assert_frame_equal(*tables, check_exact=True)


def test_few_patches_of_smooth_tissue_are_not_out_of_focus():
    rgb = generate_ring_phantom(np.empty((0, 2)), (480, 520)).rgb
    rgb[:160, :160], rgb[:, 480:] = blur_image(rgb[:160, :160], 4), blur_image(rgb[:, 480:], 4)
    blurs_um, excess_um = defocus.estimate_defocus(focus.estimate_patch_blurs_um(rgb, 160))
    assert blurs_um.max() > 2 and abs(defocus.estimate_area_error(blurs_um, excess_um)) < 0.1


def test_each_focus_patch_belongs_to_one_tile():
    slide = Box(0, 0, 1800, 1300)
    patches = [
        p for core in slide.iterate_blocks(150) for p in defocus.list_focus_patches(core, slide)
    ]
    assert sorted(patches) == defocus.list_focus_patches(slide, slide)
    assert len(patches) == 3 * 2


def test_unstained_core_is_not_pooled(working_directory):
    centers = np.mgrid[200:600:80, 200:600:80].reshape(2, -1).T
    cores = [generate_ring_phantom(centers[:count], (800, 800)).rgb for count in (25, 0)]
    for core in cores:
        core[np.hypot(*(np.indices((800, 800)) - 400)) > 380] = canvas.GLASS
    canvas.save_slide("a.tif", assemble_tma([cores, cores[:1] * 2], 1000))
    (working_directory / "map.csv").write_text("P1,P1\nP2,P3\n")
    results = wsi.measure_mvd("a.tif", "out", tma_map="map.csv", tma_orientation="identity")
    flagged = results.regions.dropna(subset="needs_review")
    assert flagged["core"].tolist() == ["A2"] and "no DAB" in flagged["needs_review"].item()
    assert results.patients["mvd_per_mm2"][0] == pytest.approx(results.regions["mvd_per_mm2"][0])
