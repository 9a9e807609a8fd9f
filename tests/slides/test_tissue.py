import cv2
import numpy as np
import pytest
from PIL import Image

import wsi
from wsi.imaging.boxes import Box
from wsi.phantoms import canvas
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.slides.tissue.detection import estimate_glass_color, find_tissue
from wsi.slides.tissue.parameters import TissueParameters

PURPLE, PINK = (0.5, 0.2, 0.6), (0.95, 0.55, 0.72)


@pytest.fixture
def tissue_detector(tmp_path_factory):
    def detect_tissue(rgb, mpp=1.0):
        path = tmp_path_factory.mktemp("tissue") / "a.tif"
        canvas.save_slide(path, rgb.astype(np.uint8), mpp)
        return wsi.open_slide(path).tissue

    return detect_tissue


@pytest.fixture(scope="module")
def section():
    """A tissue square of 0.36 mm² on glass, at 1 µm per pixel."""
    rgb = np.full((1000, 1600, 3), 245, np.uint8)
    rgb[200:800, 200:800] = cv2.pyrDown(generate_prostate_phantom("4", (1200, 1200), 0))
    return rgb


@pytest.fixture(scope="module")
def kidney(data_directory):
    """A field at 0.5 µm per pixel with pale tissue in its lower half, and the glass color."""
    slide = wsi.open_slide(data_directory / "slides/kidney-cd34-20x.tif")
    return slide.plane(0.5).read(Box(1200, 3000, 3900, 6000)), slide.tissue.glass


@pytest.mark.parametrize("blur_um", [0, 30])
@pytest.mark.parametrize("color", [PURPLE, PINK, (0.8, 0.78, 0.74)])
def test_ink_and_smudges_do_not_increase_tissue_area(tissue_detector, section, color, blur_um):
    transmittance = np.ones(section.shape, np.float32)
    cv2.line(transmittance, (500, 0), (900, 1000), color, 200)
    cv2.circle(transmittance, (1300, 500), 180, color, 160)
    transmittance = cv2.GaussianBlur(transmittance, (0, 0), blur_um) if blur_um else transmittance
    assert tissue_detector(section * transmittance).area_mm2 == pytest.approx(0.36, rel=0.04)


def test_mask_excludes_tissue_under_opaque_ink(tissue_detector, section):
    rgb = section.copy()
    rgb[:, 600:900] = (120, 50, 150)
    assert tissue_detector(rgb).area_mm2 == pytest.approx(0.24, rel=0.04)


@pytest.mark.parametrize("side", [40, 41])
def test_glass_color_is_median_of_background_pixels(side):
    rgb = np.random.default_rng(side).integers((230, 233, 236), (234, 237, 240), (side, side, 3))
    assert (
        estimate_glass_color(rgb.astype(np.uint8), 4.0).tolist() == np.median(rgb, (0, 1)).tolist()
    )


def test_mask_includes_small_smooth_secretion(tissue_detector, section):
    rgb = cv2.circle(section.copy(), (500, 500), 90, (230, 150, 190), cv2.FILLED)
    assert tissue_detector(rgb).area_mm2 == tissue_detector(section).area_mm2


def test_mask_includes_tissue_of_low_resolution_scan(tissue_detector, section):
    coarse = cv2.resize(section, None, fx=1 / 20, fy=1 / 20, interpolation=cv2.INTER_AREA)
    assert tissue_detector(coarse, 20.0).area_mm2 == pytest.approx(0.36, rel=0.1)


@pytest.mark.parametrize("hue_shift_deg", [-80, -30])
def test_mask_excludes_real_ink_recolored_purple_or_pink(
    data_directory, tissue_detector, kidney, hue_shift_deg
):
    pen = np.array(Image.open(data_directory / "artefacts/red-pen-glass.jpg"), np.float32) / 243
    hsv = cv2.cvtColor(pen.clip(0, 1), cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + hue_shift_deg) % 360
    clean = cv2.pyrDown(kidney[0])
    inked = clean.astype(np.float32)
    for top, left in ((0, 900), (400, 200)):
        inked[top : top + 512, left : left + 512] *= cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    assert tissue_detector(inked).area_mm2 == pytest.approx(
        tissue_detector(clean).area_mm2, rel=0.04
    )


def test_mask_excludes_real_smudge_adjacent_to_biopsy(data_directory):
    mask = wsi.open_slide(data_directory / "gleason/panda-biopsy/biopsy.tiff").tissue.mask
    assert mask.sample_points(np.array([830, 678]), np.array([1398, 1398])).tolist() == [
        False,
        True,
    ]


def test_mask_includes_blurred_pale_tissue(tissue_detector, kidney):
    sharp = cv2.pyrDown(kidney[0])
    assert tissue_detector(cv2.GaussianBlur(sharp, (0, 0), 5)).area_mm2 == pytest.approx(
        tissue_detector(sharp).area_mm2, rel=0.05
    )


@pytest.mark.parametrize("blur_um", [0, 16])
def test_warning_reports_area_excluded_by_blur(section, tmp_path, client, blur_um):
    rgb = section.copy()
    if blur_um:
        rgb[:, 600:] = cv2.GaussianBlur(section, (0, 0), blur_um)[:, 600:]
    results = wsi.map_tiles(lambda _: 1, rgb, tmp_path, source_mpp=1, client=client, no_report=True)
    excluded_mm2 = [
        float(text.split()[0]) for text in results.records[0].warnings if "out of focus" in text
    ]
    assert bool(excluded_mm2) == bool(blur_um)
    assert results.summary["tissue_mm2"][0] + sum(excluded_mm2) == pytest.approx(0.36, rel=0.2)


@pytest.fixture(scope="module")
def smudged_field(data_directory):
    """A real smudge in the upper 1,000 µm and H&E tissue below it, at 1 µm per pixel."""
    return cv2.pyrDown(
        np.asarray(Image.open(data_directory / "artefacts/coverslip-smudge-0.5mpp.jpg"))
    )


def test_mask_excludes_real_mottled_smudge(tissue_detector, smudged_field):
    areas_mm2 = tissue_detector(smudged_field).compute_cell_areas_um2() / 1e6
    assert areas_mm2[:250].sum() == 0
    assert areas_mm2[300:].sum() == pytest.approx(0.33, rel=0.1)


@pytest.mark.parametrize("channel_gains", [(2, 2, 2), (1.7, 2, 2.3), (2.3, 2, 1.7)])
def test_mask_excludes_darker_and_tinted_smudges(
    tissue_detector, section, smudged_field, channel_gains
):
    transmittance = smudged_field[:1000, :750].mean(2, keepdims=True) / 243
    rgb = section.astype(np.float32)
    rgb[:, 850:] *= transmittance ** np.array(channel_gains)
    assert tissue_detector(rgb.clip(0, 255)).area_mm2 == pytest.approx(0.36, rel=0.03)


def test_mask_includes_unstained_tissue_in_focus(tissue_detector, kidney):
    rgb = cv2.pyrDown(kidney[0])
    gray = np.repeat(rgb.mean(2, keepdims=True), 3, 2)
    assert tissue_detector(gray).area_mm2 == pytest.approx(tissue_detector(rgb).area_mm2, rel=0.05)


def draw_smear(spacing_um, nucleus_color, cytoplasm_color=None, cytoplasm_radius_um=8):
    """Return a lattice of cells on glass at 1 µm per pixel, and their x and y coordinates."""
    rgb = np.full((1200, 1200, 3), 243, np.uint8)
    x, y = np.mgrid[41:1160:spacing_um, 43:1160:spacing_um].reshape(2, -1)
    for center in zip(x.tolist(), y.tolist(), strict=True):
        if cytoplasm_color:
            cv2.circle(rgb, center, cytoplasm_radius_um, cytoplasm_color, cv2.FILLED)
        cv2.circle(rgb, center, 4, nucleus_color, cv2.FILLED)
    return rgb, x, y


@pytest.mark.parametrize("spacing_um", [70, 210])
@pytest.mark.parametrize(
    "cell_style",
    [
        ((90, 50, 130), (225, 185, 205)),
        ((160, 170, 205),),
        ((120, 80, 50), (225, 225, 235)),
        ((110, 40, 140), (170, 180, 220)),
        ((70, 50, 120), (130, 200, 205), 26),
    ],
    ids=["H&E", "pale bare nuclei", "DAB", "Giemsa", "Papanicolaou"],
)
def test_mask_includes_isolated_cells(tissue_detector, spacing_um, cell_style):
    rgb, x, y = draw_smear(spacing_um, *cell_style)
    tissue = tissue_detector(rgb)
    assert tissue.mask.sample_points(x, y).all()
    # Gaps under 48 µm are closed, so only a sparse lattice has glass between its cells.
    assert spacing_um < 100 or tissue.area_mm2 < len(x) * 0.003


@pytest.mark.parametrize(
    "color", [(40, 40, 40), (130, 125, 120), (30, 140, 90), (30, 80, 190), (220, 40, 60)]
)
def test_mask_excludes_dust_and_ink_particles(tissue_detector, color):
    assert tissue_detector(draw_smear(70, color)[0]).area_mm2 == 0


@pytest.mark.parametrize(("color", "expected"), [((90, 50, 130), True), ((120, 80, 50), False)])
def test_single_particle_is_tissue_only_in_hematoxylin_color(
    tissue_detector, section, color, expected
):
    rgb = cv2.circle(section.copy(), (1200, 500), 4, color, cv2.FILLED)
    assert tissue_detector(rgb).mask.sample_points(np.array(1200), np.array(500)) == expected


def test_raised_speck_limit_excludes_isolated_cells(tmp_path):
    canvas.save_slide(tmp_path / "a.tif", draw_smear(70, (90, 50, 130))[0], 1.0)
    parameters = TissueParameters.parse({"tissue_speck_mm2": 0.01})
    assert find_tissue(wsi.open_slide(tmp_path / "a.tif"), parameters).area_mm2 == 0


def test_excluded_area_includes_colored_ink(tissue_detector, section):
    rgb = section.copy()
    rgb[:, 600:900] = (30, 140, 90)
    assert tissue_detector(rgb).excluded_mm2 == pytest.approx(0.3, rel=0.1)
