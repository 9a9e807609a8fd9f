import pickle

import numpy as np
import pytest

import wsi
from wsi.imaging.boxes import Box
from wsi.phantoms import canvas


@pytest.mark.parametrize("method", ["macenko", "reinhard"])
def test_normalized_reads_have_no_seams_and_neutral_glass(he_slide, method):
    slide = wsi.open_slide(he_slide)
    rgb = slide.array(0.8, normalize=method).to_numpy()
    assert slide.array(0.8).data.name != slide.array(0.8, normalize=method).data.name
    assert np.abs(rgb.astype(int) - slide.array(0.8).to_numpy()).mean() > 2
    assert np.abs(rgb[:20, :20].mean((0, 1)) - 240).max() < 2
    plane = pickle.loads(pickle.dumps(wsi.open_slide(he_slide).plane(0.8, normalize=method)))
    for box in Box(200, 300, 600, 700).iterate_blocks(173):
        np.testing.assert_array_equal(plane.read(box), rgb[box.slices])


def test_slide_without_tissue_is_unchanged(tmp_path):
    canvas.save_slide(tmp_path / "blank.tif", np.full((600, 600, 3), 235, np.uint8))
    slide = wsi.open_slide(tmp_path / "blank.tif")
    np.testing.assert_array_equal(slide.array(normalize="macenko"), slide.array())


def test_immunostain_and_unknown_method_are_rejected(ihc_slide):
    slide = wsi.open_slide(ihc_slide)
    with pytest.raises(wsi.SlideError, match=r"ihc\.tif: stain normalization needs H&E"):
        slide.array(normalize="reinhard")
    with pytest.raises(wsi.UsageError, match="not 'vahadane'"):
        slide.array(normalize="vahadane")


@pytest.mark.parametrize("method", ["macenko", "reinhard"])
def test_eosin_rich_slide_is_normalized(data_directory, method):
    slide = wsi.open_slide(data_directory / "formats/TCGA-CR-7395-01A-01-TS1.svs", source_mpp=2)
    original, normalized = (slide.plane(16, normalize=name).read() for name in (None, method))
    is_tissue = original[..., 1] < 150
    original_excess, excess = (
        np.mean(rgb[is_tissue, 0].astype(int) - rgb[is_tissue, 1]) for rgb in (original, normalized)
    )
    assert 0 < excess < 0.7 * original_excess


@pytest.mark.parametrize("method", ["macenko", "reinhard"])
def test_fat_in_an_image_without_bare_glass_is_not_tinted(data_directory, method):
    slide = wsi.open_slide(data_directory / "nuclei/tnbc/images/09_6.jpg", source_mpp=0.25)
    fat = slide.plane(0.25, normalize=method).read(Box(200, 60, 300, 160))
    assert np.abs(fat.mean((0, 1)) - 240).max() < 8
