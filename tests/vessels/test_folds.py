import cv2
import numpy as np
import pytest

import wsi
from wsi.imaging import stains
from wsi.imaging.boxes import Box
from wsi.phantoms import canvas
from wsi.phantoms.vessels import generate_vessel_phantom
from wsi.vessels import folds


def add_fold(rgb, glass, start, end, width):
    """Return `rgb` with a second tissue layer along a line, and the mask of that fold."""
    band = cv2.line(np.zeros(rgb.shape[:2], np.uint8), start, end, 1, width) > 0
    densities = stains.compute_density(rgb, glass)
    densities[band] += np.roll(densities, 2 * width, 1)[band].clip(0)
    return stains.convert_density_to_rgb(densities, glass), band


@pytest.mark.parametrize("use_real_slide", [False, True])
def test_mvd_excludes_fold_on_pale_counterstain(request, tmp_path, client, use_real_slide):
    if use_real_slide:
        slide = wsi.open_slide(
            request.getfixturevalue("data_directory") / "slides/kidney-cd34-20x.tif"
        )
        rgb, glass = slide.plane(0.5).read(Box(1200, 3000, 3900, 6000)), slide.tissue.glass
    else:
        phantom = generate_vessel_phantom(501, (1800, 1800), per_mm2=300, coverage=None)
        rgb, glass = stains.scale_stain_density(phantom.rgb, 0.4, canvas.GLASS), canvas.GLASS
    with_fold, band = add_fold(rgb, glass, (800, 0), (1300, 2700), 260)
    canvas.save_slide(tmp_path / "clean.tif", rgb)
    canvas.save_slide(tmp_path / "folded.tif", with_fold)
    results = wsi.measure_mvd(tmp_path, tmp_path / "out", client=client, no_report=True)
    clean, folded_summary = results.summary.sort_values("slide").to_dict("records")
    tissue = wsi.open_slide(tmp_path / "clean.tif").tissue.mask.sample_box(
        Box.from_shape(band.shape), 0.5
    )
    assert clean["fold_mm2"] == 0
    assert folded_summary["fold_mm2"] == pytest.approx((band & tissue).sum() * 0.25e-6, rel=0.25)
    assert folded_summary["mvd_per_mm2"] == pytest.approx(clean["mvd_per_mm2"], rel=0.05)


def detect_straight_folds(density, walls):
    tissue = np.ones(density.shape, np.bool_)
    searches = folds.prepare_searches(density, 1 - walls, walls, tissue)
    return folds.build_fold_mask(map(folds.collect_votes, searches), tissue)


def test_fold_mask_is_independent_of_the_number_of_searches(monkeypatch):
    density = np.random.default_rng(0).uniform(0.01, 0.04, (240, 100))
    rows, columns = np.indices(density.shape)
    is_fold = abs(columns - 20 - rows / 4) < 4.5
    density[is_fold] *= 2
    walls = np.where(is_fold, 0.1, 0.05)
    expected = detect_straight_folds(density, walls)
    monkeypatch.setattr(folds, "_CELLS_PER_SEARCH", 1)
    assert folds.count_searches(density.shape) == 6
    assert expected[is_fold].mean() > 0.7
    np.testing.assert_array_equal(detect_straight_folds(density, walls), expected)


@pytest.mark.parametrize(
    ("rows", "walls_inside", "is_fold"),
    [(slice(None), 0.1, True), (slice(None), 0.02, False), (slice(25, 35), 0.1, False)],
    ids=["fold", "cord of tumour", "nest"],
)
def test_fold_detection_requires_elongation_and_high_vessel_density(rows, walls_inside, is_fold):
    density = np.random.default_rng(0).uniform(0.01, 0.04, (60, 60))
    walls, dense = np.full(density.shape, 0.05), np.zeros(density.shape, np.bool_)
    dense[rows, 25:34] = True
    density[dense] *= 2
    walls[dense] = walls_inside
    fold_mask = detect_straight_folds(density, walls)
    assert (fold_mask != (dense & is_fold)).sum() <= 0.2 * dense.sum()
