import cv2
import numpy as np
import pytest
from scipy import signal

from tests.registration.sections import FRAGMENTS, TISSUE_POINTS, create_section, move_section
from wsi.registration import evidence, matching, smoothing
from wsi.registration.alignment import align_sections
from wsi.registration.section import Section
from wsi.registration.transform import Transform


def align_images(fixed, moving, mpp=1.0):
    return align_sections(Section.from_rgb(fixed, mpp=mpp), Section.from_rgb(moving, mpp=mpp))


def compute_max_error(alignment, moving_points):
    return np.hypot(*(alignment.transform.transform_points(moving_points) - TISSUE_POINTS).T).max()


def test_deformed_section_of_unknown_scale_on_black_padding():
    y, x = np.indices((500, 500), np.float32)
    deformed = cv2.remap(
        create_section(0, stain="ihc"), x + 12 * np.sin(y / 70), y, cv2.INTER_LINEAR
    )
    points = TISSUE_POINTS - np.outer(12 * np.sin(TISSUE_POINTS[:, 1] / 70), (1, 0))
    moving, move_points = move_section(deformed, 203, 1.6, flip=True, padding=0)
    alignment = align_images(create_section(0), moving, mpp=None)
    assert alignment.review_reason is None
    assert compute_max_error(alignment, move_points(points)) < 1.5
    assert smoothing.compute_area_ratios(alignment.transform.displacements).min() > 0


def test_drifted_fragment_is_aligned_and_an_extra_one_is_ignored():
    moving, points = create_section(0, FRAGMENTS, "ihc"), TISSUE_POINTS.copy()
    drift = cv2.getRotationMatrix2D((350, 150), 30, 1) + np.array([[0, 0, 45], [0, 0, -30]])
    moved = cv2.warpAffine(moving, drift, (500, 500), borderMode=cv2.BORDER_REPLICATE)
    moving[:240, 260:] = moved[:240, 260:]
    points[1] = drift @ (*points[1], 1)
    alignment = align_images(create_section(0, [*FRAGMENTS, (440, 420, 45)]), moving)
    assert alignment.review_reason is None
    assert compute_max_error(alignment, points) < 2


def test_identical_outline_is_no_evidence():
    alignment = align_images(create_section(0, FRAGMENTS), create_section(1, FRAGMENTS), mpp=None)
    assert "no internal structure matches" in alignment.review_reason


def test_symmetric_section_is_ambiguous():
    rgb = create_section(0)
    rgb[:, 250:] = rgb[:, 249::-1]
    assert "mirror image" in align_images(rgb, rgb, mpp=None).review_reason


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (300, 300)])
@pytest.mark.parametrize("level", [0, 240, 255])
def test_blank_image_has_no_transform(shape, level):
    alignment = align_images(create_section(0), np.full((*shape, 3), level, np.uint8))
    assert alignment.transform is None
    assert "moving slide has too little tissue" in alignment.review_reason


def test_tissue_overlap_counts_misplaced_fragments_but_not_missing_ones():
    def compute_overlap(disks):
        sections = (Section.from_rgb(create_section(0, d)) for d in (FRAGMENTS, disks))
        return evidence.compute_tissue_overlap(*sections, Transform.from_affine(np.eye(3)))

    assert compute_overlap(FRAGMENTS[:1]) > 0.97
    assert compute_overlap([*FRAGMENTS[:2], (440, 400, 55), (60, 400, 55)]) < 0.75


def test_cell_correlations_match_scipy():
    fixed, moving = np.random.default_rng(0).normal(size=(2, 4, 24, 32)).astype(np.float32)
    expected = signal.correlate(moving[:, 5:19, 13:27], fixed[:, 8:16, 16:24], "valid")[0] / 64
    np.testing.assert_allclose(
        matching.correlate_cells(fixed, moving, 8, 3)[1, 2], expected, atol=1e-5
    )


@pytest.mark.parametrize("seed", range(3))
def test_field_without_folds_is_invertible(seed):
    field = smoothing.remove_folds(np.random.default_rng(seed).normal(0, 2, (20, 30, 2)))
    transform = Transform(np.eye(3), np.eye(3), field)
    points = np.random.default_rng(seed).uniform(0, 19, (5000, 2))
    round_trip = transform.transform_points(transform.inverse.transform_points(points))
    np.testing.assert_allclose(round_trip, points, atol=1e-6)
