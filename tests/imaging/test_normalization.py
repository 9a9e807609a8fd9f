import pickle

import imagecodecs
import numpy as np
import pytest
import torchstain
from skimage import color

from wsi.imaging import normalization, stains
from wsi.phantoms.prostate import generate_prostate_phantom

METHODS = ["macenko", "reinhard"]
# torchstain adds 1 to each level, and divides by Io = 240.
GLASS = np.full(3, 239)


def select_stained_pixels(rgb):
    pixels = rgb.reshape(-1, 3)
    return pixels[-np.log((pixels.min(1) + 1.0) / 240) > 0.15]


@pytest.fixture(scope="module")
def phantom():
    return generate_prostate_phantom("3", (300, 300), 0)


@pytest.fixture(params=["phantom", "TCGA-21-5784-01Z-00-DX1", "TCGA-B0-5711-01Z-00-DX1"])
def pixels(request):
    if request.param == "phantom":
        return select_stained_pixels(request.getfixturevalue("phantom"))
    directory = request.getfixturevalue("data_directory") / "nuclei/monuseg-train/images"
    return select_stained_pixels(imagecodecs.imread(directory / f"{request.param}.jpg")[::4, ::4])


def test_macenko_matches_torchstain(pixels):
    reference = torchstain.normalizers.MacenkoNormalizer(backend="numpy")
    expected = reference.normalize(pixels[None], stains=False)[0][0]
    actual = normalization.fit_normalizer("macenko", pixels, GLASS).apply(pixels)
    # torchstain truncates instead of rounding.
    assert np.abs(actual - (expected + 0.5)).max() < 1


def test_reinhard_matches_torchstain_on_tissue(pixels):
    reference = torchstain.normalizers.ReinhardNormalizer(backend="numpy")
    reference.target_means = normalization.REFERENCE_LAB_MEAN
    reference.target_stds = normalization.REFERENCE_LAB_STD
    expected = reference.normalize(pixels[None])[0]
    normalizer = normalization.fit_normalizer("reinhard", pixels, GLASS)
    is_tissue = color.rgb2lab(pixels)[:, 0] < normalizer.tissue_lightness
    assert is_tissue.mean() > 0.7
    assert np.abs(normalizer.apply(pixels) - (expected + 0.5))[is_tissue].max() < 1.5


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("strength", [0.3, 1, 2])
@pytest.mark.parametrize("glass", [(255, 255, 255), (226, 218, 231)])
def test_glass_is_neutral_and_gray_levels_keep_their_order(phantom, method, strength, glass):
    rgb = stains.convert_density_to_rgb(stains.compute_density(phantom) * strength, glass)
    normalizer = normalization.fit_normalizer(method, rgb.reshape(-1, 3), np.array(glass))
    assert normalizer.apply(np.uint8(glass)).tolist() == [240, 240, 240]
    noisy_glass = (glass + np.random.default_rng(0).integers(-2, 3, (500, 3))).clip(0, 255)
    assert normalizer.apply(np.uint8(noisy_glass)).min() > 230
    assert normalizer.apply(np.full(3, 255, np.uint8)).min() >= 240
    ramp = np.uint8(np.linspace(0.2, 1, 30)[:, None] * glass)
    assert np.diff(color.rgb2lab(normalizer.apply(ramp))[:, 0]).min() > -0.5


@pytest.mark.parametrize("method", METHODS)
def test_different_staining_converges(phantom, method):
    densities = stains.compute_density(phantom, (245,) * 3)
    images = [
        (stains.convert_density_to_rgb(densities * gain, glass), np.array(glass))
        for gain, glass in [((0.7, 0.6, 0.7), (250,) * 3), ((1.2, 1.3, 1.1), (228, 220, 232))]
    ]
    first, second = (
        normalization.fit_normalizer(method, rgb.reshape(-1, 3), glass).apply(rgb).astype(int)
        for rgb, glass in images
    )
    original_difference = np.abs(images[0][0].astype(int) - images[1][0]).mean()
    assert np.abs(first - second).mean() < original_difference / 5


@pytest.mark.parametrize("method", METHODS)
def test_faded_stain_converges(pixels, method):
    faded = stains.scale_stain_density(pixels, 0.25, GLASS)
    expected, actual = (
        normalization.fit_normalizer(method, rgb, GLASS).apply(rgb).astype(int)
        for rgb in (pixels, faded)
    )
    assert np.median(np.abs(actual - expected)) < np.median(faded - expected) / 2


@pytest.mark.parametrize("method", METHODS)
def test_result_depends_only_on_the_pixel_value(phantom, method):
    normalizer = normalization.fit_normalizer(method, phantom.reshape(-1, 3), GLASS)
    rgb = np.random.default_rng(0).integers(0, 256, (61, 67, 3), np.uint8)
    expected = normalizer.apply(rgb)
    rgb.flags.writeable = False
    serialized = pickle.dumps(normalizer)
    assert len(serialized) < 1000
    for index in [np.s_[:], np.s_[3:40, 5:6], np.s_[::-1, ::3], np.s_[None], np.s_[:0]]:
        np.testing.assert_array_equal(pickle.loads(serialized).apply(rgb[index]), expected[index])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([stains.HEMATOXYLIN], "no eosin"),
        ([stains.EOSIN], "only one stain"),
        ([stains.DAB], "no eosin"),
        ([(stains.HEMATOXYLIN + stains.EOSIN) / 2], "only one stain"),
        ([np.zeros(3)], "the tissue sample has 0"),
    ],
)
def test_other_stains_are_rejected(method, vectors, message):
    concentrations = np.random.default_rng(0).uniform(0, 0.8, (5000, len(vectors)))
    pixels = stains.convert_density_to_rgb(concentrations @ np.array(vectors), GLASS)
    with pytest.raises(normalization.StainError, match=message):
        normalization.fit_normalizer(method, pixels, GLASS)
