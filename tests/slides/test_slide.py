"""Tests of real slide formats, resampling, the tile grid and the tissue mask."""

import pickle

import cv2
import numpy as np
import openslide
import pytest
import tifffile
import xarray
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import wsi
from wsi.imaging import stains
from wsi.imaging.boxes import Box
from wsi.phantoms import canvas
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.slides import tiles
from wsi.slides.slide import make_array_plane
from wsi.slides.tissue.mask import Mask

PIXELS = generate_prostate_phantom("3", (300, 420), 1)
FORMATS = {
    "CMU-1-Small-Region.svs": (2220, 2967, 0.499),
    "CMU-1-Small-Region-dicom": (2220, 2967, 0.499),
    "CMU-1-Small-Region.jpeg.tiff": (2220, 2967, None),
    "CMU-1-Small-Region.webp.tiff": (2220, 2967, None),
    "TCGA-CR-7395-01A-01-TS1.svs": (4443, 3567, None),
    "instanseg-HE_example.tif": (1380, 1484, 0.5),
    "test3-TRITC.ndpi": (3968, 4864, 0.228),
    "openslide-boxes.tiff": (300, 250, None),
    "openslide-small.svs": (16, 16, 0.499),
}


@pytest.mark.parametrize("name", FORMATS)
def test_real_formats_match_openslide(data_directory, name):
    path = data_directory / "formats" / name
    slide = wsi.open_slide(path)
    assert (slide.width, slide.height, slide.mpp and round(slide.mpp, 3)) == FORMATS[name]
    box = Box(0, 0, 333, 411).translate(slide.height // 3, slide.width // 3) & slide.plane().box
    if "webp" in name or "instanseg" in name:
        expected = tifffile.imread(path)[box.slices]
    else:
        reference = openslide.OpenSlide(next(path.iterdir()) if path.is_dir() else path)
        expected = np.asarray(reference.read_region((box.left, box.top), 0, box.shape[::-1]))[
            ..., :3
        ]
    np.testing.assert_array_equal(slide.array()[box.slices], expected)


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "CMU-1-Small-Region.jpeg.tiff"])
def test_reduced_jpeg_decoding_matches_averaging(data_directory, name):
    slide = wsi.open_slide(data_directory / "formats" / name, source_mpp=0.5)
    expected = cv2.resize(
        slide.plane().read(Box(800, 800, 1600, 1600)), (400, 400), interpolation=cv2.INTER_AREA
    )
    assert abs(slide.plane(1.0).read(Box(400, 400, 800, 800)) - expected.astype(int)).mean() < 4


WRITERS = {
    "strips.tif": lambda path: tifffile.imwrite(path, PIXELS, rowsperstrip=7, compression="lzw"),
    "one-strip.tif": lambda path: tifffile.imwrite(path, PIXELS),
    "planar.tif": lambda path: tifffile.imwrite(
        path, PIXELS.transpose(2, 0, 1), photometric="rgb", tile=(64, 64)
    ),
    "deep.tif": lambda path: tifffile.imwrite(
        path, PIXELS.astype(np.uint16) * 257, tile=(64, 64), byteorder=">"
    ),
    "channels.ome.tif": lambda path: tifffile.imwrite(
        path, PIXELS.transpose(2, 0, 1), photometric="minisblack", metadata={"axes": "CYX"}
    ),
    "rgba.tif": lambda path: Image.fromarray(PIXELS).convert("RGBA").save(path),
    "Größe [1] 試料.TIF": lambda path: tifffile.imwrite(
        path, PIXELS, description="Größe".encode(), metadata=None
    ),
    "rgba.PNG": lambda path: Image.fromarray(PIXELS).convert("RGBA").save(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_file_encodings_decode_to_equal_pixels(tmp_path, name):
    WRITERS[name](tmp_path / name)
    slide = wsi.open_slide(tmp_path / name, source_mpp=0.5)
    np.testing.assert_array_equal(slide.array()[13:277, 70:], PIXELS[13:277, 70:])
    np.testing.assert_array_equal(
        slide.plane(1.3).read(), make_array_plane(PIXELS, 0.5, 1.3).read()
    )


def test_missing_tiles_and_transparent_pixels_are_white(tmp_path):
    segments = iter([PIXELS[:64, :64], None])
    tifffile.imwrite(
        tmp_path / "a.tif",
        segments,
        shape=(64, 128, 3),
        dtype="u1",
        tile=(64, 64),
        compression="zlib",
    )
    Image.fromarray(np.dstack([PIXELS * 0, PIXELS[..., 0] * 0])).save(tmp_path / "b.png")
    assert (wsi.open_slide(tmp_path / "a.tif").array()[:, 64:] == 255).all()
    assert (wsi.open_slide(tmp_path / "b.png").array() == 255).all()


def test_anisotropic_pixels_are_resampled_to_square(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", PIXELS.repeat(2, 1), resolution=(4e4, 2e4), resolutionunit="centimeter"
    )
    actual = wsi.open_slide(tmp_path / "a.tif").array(mpp=0.5).to_numpy()
    assert actual.shape == PIXELS.shape
    assert abs(actual - PIXELS.astype(int)).mean() < 2


def test_source_mpp_overrides_file_but_default_mpp_does_not(he_slide):
    assert wsi.open_slide(he_slide, default_mpp=0.25).mpp == 0.5
    assert wsi.open_slide(he_slide, source_mpp=0.25).mpp == 0.25


def test_open_slide_rejects_oversized_image(tmp_path):
    Image.new("1", (16000, 16000)).save(tmp_path / "big.png")
    with pytest.raises(wsi.SlideError, match="over the limit"):
        wsi.open_slide(tmp_path / "big.png")


@given(st.floats(0.11, 1.0), st.integers(-20, 60), st.integers(-20, 60), st.integers(1, 70))
def test_pixel_values_are_independent_of_read_box(source_mpp, top, left, side):
    plane = make_array_plane(PIXELS, source_mpp, 0.5)
    frame, box = plane.box.expand(140), Box(top, left, top + side, left + side)
    np.testing.assert_array_equal(
        plane.read(box), plane.read(frame)[box.get_relative_slices(frame)]
    )


@pytest.mark.parametrize("source_mpp", [0.35, 0.475, 0.75])
def test_resampling_matches_pillow(source_mpp):
    actual = make_array_plane(PIXELS[:280, :400], source_mpp, 0.5).read()
    expected = Image.fromarray(PIXELS[:280, :400]).resize(
        actual.shape[1::-1], Image.Resampling.BICUBIC
    )
    assert abs(actual - np.asarray(expected, int)).mean() < 0.7


@given(st.integers(0, 99), st.integers(8, 90), st.sampled_from([0.3, 0.5, 2.0, 7.0]))
def test_tile_grid_contains_tiles_that_intersect_mask(seed, size, mpp):
    mask = Mask(np.random.default_rng(seed).random((23, 31)) < 0.02, 4.0)
    plane_box = Box.from_shape((round(92 / mpp), round(124 / mpp)))
    expected = {
        block[:2] for block in plane_box.iterate_blocks(size) if mask.sample_box(block, mpp).any()
    }
    actual = set(map(tuple, tiles.find_core_origins(mask, mpp, plane_box.shape, size).tolist()))
    assert actual == expected if mpp < 4 else actual >= expected


def test_lazy_tiles_round_trip_through_pickle_and_zarr(he_slide, tmp_path):
    slide = pickle.loads(pickle.dumps(wsi.open_slide(he_slide)))
    stack = slide.tiles(size=200, overlap=16, mpp=0.5)
    assert stack.dims == ("tile", "y", "x", "c")
    assert stack.chunks[0] == (1,) * len(stack)
    assert 30 < len(stack) < 7 * 8
    stack.to_zarr(tmp_path / "tiles.zarr", consolidated=False)
    tile = xarray.open_zarr(tmp_path / "tiles.zarr", consolidated=False)["rgb"][17]
    y, x = int(tile["origin_y"]), int(tile["origin_x"])
    np.testing.assert_array_equal(tile, slide.array(mpp=0.5)[y : y + 232, x : x + 232])


def test_mask_excludes_ink_edges_bubbles_and_unscanned_area(tmp_path):
    rgb = np.full((3000, 4000, 3), 245, np.uint8)
    rgb[200:1400, 200:1400] = generate_prostate_phantom("4", (1200, 1200), 0)
    for i, ink in enumerate([(30, 60, 170), (20, 120, 70), (25, 25, 28), (220, 30, 40)]):
        cv2.line(rgb, (1800 + 400 * i, 200), (1900 + 400 * i, 1400), ink, 200)
    cv2.line(rgb, (0, 1800), (4000, 1850), (120, 120, 120), 30)
    cv2.circle(rgb, (900, 2400), 220, (90, 90, 90), 20)
    rgb[2200:, 2500:] = 0
    canvas.save_slide(tmp_path / "a.tif", rgb)
    assert wsi.open_slide(tmp_path / "a.tif").tissue.area_mm2 == pytest.approx(0.36, rel=0.03)


def test_mask_of_pale_tissue_is_independent_of_dab(data_directory, tmp_path):
    slide = wsi.open_slide(data_directory / "slides/kidney-cd34-20x.tif")
    assert slide.tissue.area_mm2 == pytest.approx(8.7, rel=0.07)
    glass = slide.tissue.glass
    densities = stains.compute_density(slide.plane(4.0).read(), glass)
    dab = (densities @ stains.build_unmixing_matrix(stains.HEMATOXYLIN, stains.DAB)[:, 1]).clip(0)
    without_dab = stains.convert_density_to_rgb(
        densities - dab[..., None] * stains.DAB.astype("f4"), glass
    )
    canvas.save_slide(tmp_path / "a.tif", without_dab, 4.0)
    assert wsi.open_slide(tmp_path / "a.tif").tissue.area_mm2 == pytest.approx(
        slide.tissue.area_mm2, rel=0.03
    )


def test_mask_includes_fat(data_directory):
    mask = wsi.open_slide(data_directory / "slides/pancreas-he-20x.tif").tissue.mask
    assert mask.sample_box(Box(14500, 16300, 15600, 17200), 0.526624).mean() > 0.97
