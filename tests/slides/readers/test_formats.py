"""Tests that scanner and converter layouts are read correctly or rejected with a reason."""

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

import wsi
from tests.slides import slide_files as files
from tests.slides.slide_files import (
    FIELD,
    LABEL,
    SECOND_FIELD,
    downsample_image,
    make_resolution_options,
    pad_image,
    write_pages,
)
from wsi.imaging.boxes import Box
from wsi.slides.readers import formats
from wsi.slides.slide import make_array_plane

PLANES = np.moveaxis(FIELD, 2, 0)
UNTILED = {"tile": None}


def assert_slide_matches(slide, rgb, tolerance=0.0):
    """Assert that `slide` matches `rgb` at full resolution and at three reduced scales."""
    height, width = rgb.shape[:2]
    assert abs(slide.plane().read()[:height, :width] - rgb.astype(int)).mean() <= tolerance
    for mpp in (1.0, 2.0, 4.0):
        expected = make_array_plane(rgb, 0.5, mpp).read()[:-1, :-1]
        actual = slide.plane(mpp).read(Box.from_shape(expected.shape))
        assert abs(actual - expected.astype(int)).mean() <= tolerance + 1


def read_with_openslide(path, box=None):
    slide = openslide.OpenSlide(path)
    box = box or Box.from_shape(slide.dimensions[::-1])
    return np.asarray(slide.read_region((box.left, box.top), 0, box.shape[::-1]))[..., :3]


def write_channel_pages(path, xml, order=(0, 1, 2), palettes=False):
    pages = []
    for channel in order:
        table = np.outer(np.arange(3) == channel, np.arange(256) * 257).astype("u2")
        options = {"photometric": "palette", "colormap": table} if palettes else {}
        pages.append(
            (PLANES[channel], make_resolution_options(0.5) | options | {"description": xml})
        )
    return write_pages(path, *pages)


def write_12_bit_tiff(path, **options):
    return write_pages(path, (np.rint(FIELD * (4095 / 255)).astype("u2"), options))


def write_extra_sample(path, sample_type, value):
    pixels = np.dstack([FIELD, np.full(FIELD.shape[:2], value, "u1")])
    return files.write_pyramid(path, pixels, photometric="rgb", extrasamples=[sample_type])


def write_qptiff(path):
    factors = {"FullResolution": 1, "Thumbnail": 8, "ReducedResolution": 2, "Overview": 6}
    pages = [
        (
            downsample_image(FIELD, factor),
            files.make_qptiff_options(image_type) | make_resolution_options(factor / 2),
        )
        for image_type, factor in factors.items()
    ]
    return write_pages(path, *pages, (LABEL, files.make_qptiff_options("Label")))


NAMED_BGR = "".join(f'<Channel Name="{name}"/>' for name in ("Blue", "Green", "Red"))
COLORED_BGR = "".join(f'<Channel Color="{color}"/>' for color in (65535, 16711935, -16776961))
FIELD_WRITERS = {
    "12-bit.ome.tif": lambda path: write_12_bit_tiff(
        path, description=files.make_ome_xml(SignificantBits=12)
    ),
    "12-bit.tif": lambda path: write_12_bit_tiff(
        path, extratags=[(281, "H", 3, [4095] * 3)], **make_resolution_options(0.5)
    ),
    "palettes.ome.tif": lambda path: write_channel_pages(
        path, files.make_ome_xml("<TiffData/>"), palettes=True
    ),
    "palettes-bgr.tif": lambda path: write_channel_pages(path, None, (2, 1, 0), palettes=True),
    "no-tiff-data.ome.tif": lambda path: write_channel_pages(path, files.make_ome_xml()),
    "named-bgr.ome.tif": lambda path: write_channel_pages(
        path, files.make_ome_xml(NAMED_BGR), (2, 1, 0)
    ),
    "coloured-bgr.ome.tif": lambda path: write_channel_pages(
        path, files.make_ome_xml(COLORED_BGR), (2, 1, 0)
    ),
    "imagej.tif": lambda path: tifffile.imwrite(
        path, PLANES, imagej=True, resolution=(2, 2), metadata={"axes": "CYX", "unit": "um"}
    ),
    "bytes.svs": lambda path: files.write_svs(path, b"|MPP = 0.5000|Elapsed = \x03\x8d"),
    "comma.svs": lambda path: files.write_svs(path, b"|MPP = 0,5000|Left = 1,5|Note"),
    "bytes.ome.tif": lambda path: files.write_pyramid(
        path, FIELD, description=files.make_ome_xml(ID="?").encode().replace(b"?", b"\x8d\x01")
    ),
    "comma.ome.tif": lambda path: write_pages(
        path, (FIELD, {"description": files.make_ome_xml(PhysicalSizeX="0,5", PhysicalSizeY="0,5")})
    ),
    "unspecified-sample.tif": lambda path: write_extra_sample(path, "unspecified", 0),
    "opaque.tif": lambda path: write_extra_sample(path, "assocalpha", 255),
    "label-first.ome.tif": lambda path: files.write_ome(
        path,
        ("label", LABEL, 0.5),
        ("overview", FIELD.repeat(2, 1), 3.5),
        ("20x_BF_01", FIELD, 0.5),
    ),
    "unnamed-photographs.ome.tif": lambda path: files.write_ome(
        path, ("", LABEL, None), ("", FIELD, 0.5), ("", SECOND_FIELD, 10.0)
    ),
    "flat-pyramid.ome.tif": lambda path: files.write_ome(
        path, *((f"a.svs #{factor}", downsample_image(FIELD, factor), 0.5) for factor in (1, 2, 4))
    ),
    "label-first.tif": lambda path: write_pages(
        path, (LABEL, UNTILED), (FIELD, make_resolution_options(0.5))
    ),
    "tiled-label.tif": lambda path: write_pages(
        path, (LABEL, make_resolution_options(0.5)), (FIELD, make_resolution_options(0.5))
    ),
    "large-label.tif": lambda path: write_pages(
        path,
        (np.tile(LABEL, (8, 8, 1)), UNTILED | make_resolution_options(0.5)),
        (FIELD, make_resolution_options(0.5)),
    ),
    "thumbnail-first.tif": lambda path: write_pages(
        path,
        (downsample_image(FIELD, 8), make_resolution_options(0.5)),
        (FIELD, make_resolution_options(0.5)),
    ),
    "label-first.zarr": lambda path: files.write_zarr(
        path, ("label image", LABEL, None), ("scan", FIELD, 0.5), chunk=512
    ),
    "brightfield.qptiff": write_qptiff,
}


@pytest.mark.parametrize("name", FIELD_WRITERS)
def test_open_slide_parses_metadata_variants(tmp_path, name):
    FIELD_WRITERS[name](tmp_path / name)
    slide = wsi.open_slide(tmp_path / name)
    assert (slide.height, slide.width, slide.mpp) == (763, 901, 0.5)
    assert slide.name == name.partition(".")[0]
    assert formats.list_scene_names(slide.url) == formats.list_companions(slide.url) == []
    assert_slide_matches(slide, FIELD)


@pytest.mark.parametrize("version", ["0.1", "0.2", "0.3"])
def test_open_slide_reads_old_ome_zarr_versions(tmp_path, version):
    files.write_zarr(tmp_path / "a.zarr", ("", FIELD, None), version=version, chunk=512)
    assert_slide_matches(wsi.open_slide(tmp_path / "a.zarr", source_mpp=0.5), FIELD)


def test_aperio_jpeg_2000_decodes_as_ycbcr_without_subsampling(tmp_path):
    encoded = (
        imagecodecs.jpeg2k_encode(
            files.to_ycbcr(tile), codecformat="j2k", mct=False, reversible=True
        )
        for tile in files.iterate_tiles(SECOND_FIELD)
    )
    options = {
        "shape": SECOND_FIELD.shape,
        "dtype": "u1",
        "compression": 33003,
        "compressionargs": None,
    }
    path = write_pages(tmp_path / "a.svs", (encoded, options | {"description": files.APERIO}))
    assert (
        abs(wsi.open_slide(path).plane().read() - read_with_openslide(path).astype(int)).max() <= 1
    )


def test_packed_ycbcr_matches_openslide(tmp_path):
    def pack_tile(tile):
        samples = files.to_ycbcr(tile)
        luma = samples[..., 0].reshape(64, 2, 64, 2).swapaxes(1, 2).reshape(64, 64, 4)
        return imagecodecs.zlib_encode(np.dstack([luma, samples[::2, ::2, 1:]]).tobytes())

    options = {"shape": FIELD.shape, "dtype": "u1", "photometric": "ycbcr"}
    path = write_pages(tmp_path / "a.tif", (map(pack_tile, files.iterate_tiles(FIELD)), options))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["YCbCrSubSampling"].overwrite((2, 2))
    assert (
        abs(wsi.open_slide(path).plane().read() - read_with_openslide(path).astype(int)).max() <= 1
    )


def test_premultiplied_alpha_is_composited_on_white(tmp_path):
    pixels = np.dstack([FIELD // 2, np.full(FIELD.shape[:2], 128, "u1")])
    path = files.write_pyramid(tmp_path / "a.tif", pixels, extrasamples=["assocalpha"])
    assert_array_equal(wsi.open_slide(path).plane().read(), FIELD // 2 + 127)


def test_trestle_reader_removes_tile_overlap(tmp_path):
    rows, columns = ((np.arange(count)[:, None] * 112 + np.arange(128)).ravel() for count in (6, 7))
    options = {"software": "MedScan", "description": "OverlapsXY= 16 16", "resolution": (0.5, 0.5)}
    slide = wsi.open_slide(write_pages(tmp_path / "a.tif", (FIELD[rows][:, columns], options)))
    assert (slide.height, slide.width, slide.mpp) == (688, 800, 0.5)
    assert_slide_matches(slide, FIELD[:688, :800])


def write_philips(path, shapes):
    pages = [
        (pad_image(downsample_image(FIELD, 2**i), shape), {}) for i, shape in enumerate(shapes)
    ]
    pages[0][1].update(software="Philips DP v1.0", description=files.make_philips_xml([1, 2, 4]))
    return write_pages(path, *pages)


PYRAMID_WRITERS = {
    "extra-column.tiff": lambda path: write_philips(path, [(768, 1024), (384, 768), (384, 384)]),
    "short-of-a-row.tiff": lambda path: write_philips(path, [(768, 1024), (256, 512), (128, 256)]),
    "dicom": files.write_dicom,
    "padded.tif": lambda path: files.write_pyramid(
        path,
        FIELD,
        *(files.pad_to_tiles(downsample_image(FIELD, factor), 128) for factor in (2, 4)),
    ),
    "empty-tiles.svs": lambda path: files.drop_tiles(
        files.drop_tiles(files.write_svs(path), 2, [1, 5, 6]), 3, [0]
    ),
}


@pytest.mark.parametrize("name", PYRAMID_WRITERS)
def test_padded_and_sparse_levels_have_correct_downsamples(tmp_path, name, caplog):
    slide = wsi.open_slide(PYRAMID_WRITERS[name](tmp_path / name))
    assert slide.header.downsamples == ((1, 1), (2, 2), (4, 4))
    assert_slide_matches(slide, FIELD, tolerance=0)
    assert "differs" not in caplog.text


REDUCED_FIELD = downsample_image(FIELD, 4)
INVALID_LEVELS = {
    "blank": np.full_like(REDUCED_FIELD, 243),
    "black": np.zeros_like(REDUCED_FIELD),
    "moved": np.roll(REDUCED_FIELD, 24, 1),
    "mirrored": REDUCED_FIELD[::-1],
    "red for blue": REDUCED_FIELD[..., ::-1],
    "squeezed": pad_image(downsample_image(FIELD, 5), REDUCED_FIELD.shape[:2]),
}


@pytest.mark.parametrize("fault", INVALID_LEVELS)
def test_level_validation_rejects_mismatched_level(tmp_path, fault, caplog):
    slide = wsi.open_slide(files.write_pyramid(tmp_path / "a.tif", FIELD, INVALID_LEVELS[fault]))
    flat = wsi.open_slide(files.write_pyramid(tmp_path / "flat.tif", FIELD))
    assert_array_equal(slide.overview(200).read(), flat.overview(200).read())
    assert_slide_matches(slide, FIELD)
    assert "level 1 of its pyramid differs" in caplog.text


def test_level_validation_detects_single_blank_tile(tmp_path):
    rgb = np.tile(files.TISSUE, (4, 4, 1))
    reduced_level = downsample_image(rgb, 4)
    reduced_level[128:256, 256:384] = 255
    slide = wsi.open_slide(files.write_pyramid(tmp_path / "a.tif", rgb, reduced_level))
    assert abs(slide.plane(2.0).read() - downsample_image(rgb, 4).astype(int)).max() <= 1


def test_level_validation_accepts_real_slides(data_directory, caplog):
    paths = [
        *data_directory.glob("slides/*.tif"),
        *data_directory.glob("formats/*"),
        *data_directory.glob("gleason/*/biopsy.*"),
    ]
    for slide in map(wsi.open_slide, paths):
        for height, width in slide.header.shapes[1:]:
            slide.overview(max(height, width)).read(Box(0, 0, 1, 1))
        slide.overview(400).read()
    assert len(paths) > 10
    assert "differs" not in caplog.text


def test_leica_coordinates_are_relative_to_bounds(tmp_path):
    slide = wsi.open_slide(files.write_scn(tmp_path / "a.scn", 512, 256))
    assert (slide.height, slide.width, slide.header.origin) == (763, 901, (256, 512))
    assert_array_equal(slide.plane().read(), FIELD)
    # OpenSlide rounds the position of a reduced level to one of its pixels.
    reference = wsi.open_slide(files.write_pyramid(tmp_path / "a.tif", FIELD))
    assert (slide.tissue.mask.cells == reference.tissue.mask.cells).mean() > 0.97


def test_sparse_tiff_bounds_match_openslide(tmp_path):
    path = files.write_pyramid(tmp_path / "a.tif", FIELD, REDUCED_FIELD)
    files.drop_tiles(path, 0, [i for i in range(48) if i < 8 or i % 8 in (0, 1, 7)])
    properties = openslide.OpenSlide(path).properties
    top, left, *shape = (
        int(properties[f"openslide.bounds-{name}"]) for name in ("y", "x", "height", "width")
    )
    slide = wsi.open_slide(path)
    assert (slide.header.origin, [slide.height, slide.width]) == ((top, left), shape)
    assert (top, left) == (128, 256)
    assert_slide_matches(
        slide, read_with_openslide(path, Box.from_shape(shape).translate(top, left))
    )


def test_sparse_svs_is_not_cropped(tmp_path):
    path = files.drop_tiles(files.write_svs(tmp_path / "a.svs"), 0, range(8))
    assert "openslide.bounds-y" not in openslide.OpenSlide(path).properties
    assert_array_equal(wsi.open_slide(path).plane().read()[128:], FIELD[128:])


TWO_SCANS = (
    ("label", LABEL, None),
    ("a.czi - left/1", FIELD, 0.5),
    ("a.czi - right", SECOND_FIELD, 0.5),
)
SCENE_WRITERS = {
    "a.ome.tif": (lambda path: files.write_ome(path, *TWO_SCANS), ["left_1", "right"]),
    "a.ome.zarr": (lambda path: files.write_zarr(path, *TWO_SCANS, chunk=512), ["left_1", "right"]),
    "a.ome.tiff": (
        lambda path: files.write_ome(path, ("scan", FIELD, None), ("Scan", SECOND_FIELD, None)),
        ["scan_1", "Scan_2"],
    ),
    "a.tif": (
        lambda path: write_pages(
            path,
            (FIELD, make_resolution_options(0.5)),
            (SECOND_FIELD, make_resolution_options(0.5)),
        ),
        ["scene_1", "scene_2"],
    ),
    "a.czi": (
        lambda path: files.write_czi(
            path,
            files.make_czi_subblock(FIELD),
            files.make_czi_subblock(SECOND_FIELD, left=1000, S=1),
        ),
        ["scene_1", "scene_2"],
    ),
}


@pytest.mark.parametrize("name", SCENE_WRITERS)
def test_open_slide_selects_scene_by_name(tmp_path, name):
    write, names = SCENE_WRITERS[name]
    url = str(write(tmp_path / name))
    assert formats.list_scene_names(url) == names
    for scene, rgb in zip(names, (FIELD, SECOND_FIELD), strict=True):
        slide = wsi.open_slide(url, scene=scene)
        assert slide.name == f"a-{scene}"
        assert_array_equal(slide.array(), rgb)
    for scene in (None, "label"):
        with pytest.raises(wsi.SlideError, match=", ".join(names)):
            wsi.open_slide(url, scene=scene)


def test_scenes_with_equal_aspect_ratio_are_not_levels(tmp_path):
    squares = [
        (name, FIELD[:side, :side], 0.5) for name, side in [("a", 512), ("b", 256), ("c", 128)]
    ]
    assert formats.list_scene_names(str(files.write_ome(tmp_path / "a.ome.tif", *squares))) == list(
        "abc"
    )


def test_scene_and_companion_lookup_skips_single_file_formats(tmp_path):
    assert (
        formats.list_scene_names(f"{tmp_path}/a.svs")
        == formats.list_companions(f"{tmp_path}/a.svs")
        == []
    )
    assert formats.list_companions(f"{tmp_path}/a.mrxs") == [f"{tmp_path}/a"]
    with pytest.raises(wsi.SlideError, match="no such file"):
        formats.list_scene_names(f"{tmp_path}/a.tif")


def test_vms_lists_image_files_as_companions(tmp_path):
    index = "[Virtual Microscope Specimen]\r\nImageFile=a.jpg\r\nImageFile(1,0)=a (1,0).jpg\r\n"
    (tmp_path / "a.vms").write_text(index + "MapFile=map.jpg\r\nMacroImage=macro.jpg\r\n")
    parts = [f"{tmp_path}/{name}.jpg" for name in ("a", "a (1,0)", "map", "macro")]
    assert formats.list_companions(f"{tmp_path}/a.vms") == parts
    with pytest.raises(wsi.SlideError, match=r"a\.jpg.*not found"):
        wsi.open_slide(tmp_path / "a.vms")


@pytest.mark.parametrize("has_single_metadata_file", [False, True])
def test_multi_file_ome_tiff_opens_from_any_file(tmp_path, has_single_metadata_file):
    urls = [f"{tmp_path}/{channel}.ome.tif" for channel in range(3)]
    links = "".join(
        f'<TiffData FirstC="{channel}" IFD="0">'
        f'<UUID FileName="{channel}.ome.tif">urn:{channel}</UUID></TiffData>'
        for channel in range(3)
    )
    for channel, url in enumerate(urls):
        xml = files.make_ome_xml(links, f'UUID="urn:{channel}"')
        if channel and has_single_metadata_file:
            link = '<BinaryOnly MetadataFile="0.ome.tif" UUID="urn:0"/>'
            xml = f'<OME UUID="urn:{channel}">{link}</OME>'
        write_pages(url, (PLANES[channel], {"description": xml}))
    for url in urls:
        assert sorted([url, *formats.list_companions(url)]) == urls
        assert_array_equal(wsi.open_slide(url).plane().read(), FIELD)
    write_pages(urls[2], (PLANES[0], {"description": xml}))
    assert_array_equal(wsi.open_slide(urls[0]).plane().read(), FIELD[..., [0, 1, 0]])
    (tmp_path / "2.ome.tif").unlink()
    with pytest.raises(wsi.SlideError, match=r"2\.ome\.tif is missing"):
        wsi.open_slide(urls[0])


STACK = np.stack([SECOND_FIELD] * 3)
EXTERNAL_LINKS = "".join(
    f'<TiffData><UUID FileName="../{n}.tif">{n}</UUID></TiffData>' for n in "ab"
)
UNSUPPORTED_FILES = {
    "z.svs": (lambda path: files.write_svs(path, planes=3), "3 focal planes"),
    "z.ome.tif": (lambda path: tifffile.imwrite(path, STACK, metadata={"axes": "ZYXS"}), "3 focal"),
    "t.ome.tif": (lambda path: tifffile.imwrite(path, STACK, metadata={"axes": "TYXS"}), "3 time"),
    "z-imagej.tif": (
        lambda path: tifffile.imwrite(path, STACK[..., 0], imagej=True, metadata={"axes": "ZYX"}),
        "3 focal planes",
    ),
    "pages.tif": (
        lambda path: write_pages(path, (SECOND_FIELD, {}), (SECOND_FIELD, {})),
        "z-stack",
    ),
    "z.scn": (lambda path: files.write_scn(path, 0, 0, planes=2), "2 focal planes"),
    "z-dicom": (lambda path: files.write_dicom(path, planes=2), "several focal planes"),
    "two.ome.tif": (
        lambda path: tifffile.imwrite(path, PLANES[:2]),
        "2 channels, like fluorescence",
    ),
    "label.ome.tif": (
        lambda path: files.write_ome(path, ("label", LABEL, 0.5)),
        "no scan, only: label",
    ),
    "cmyk.tif": (
        lambda path: Image.fromarray(SECOND_FIELD).convert("CMYK").save(path),
        "SEPARATED",
    ),
    "float.tif": (
        lambda path: tifffile.imwrite(path, SECOND_FIELD[..., 0].astype("f4")),
        "float32",
    ),
    "rgba-jpeg.tif": (
        lambda path: Image.fromarray(SECOND_FIELD).convert("RGBA").save(path, compression="jpeg"),
        "JPEG with 4 samples",
    ),
    "silent-12-bit.tif": (write_12_bit_tiff, "how many are significant"),
    "not-10-bit.ome.tif": (
        lambda path: write_12_bit_tiff(path, description=files.make_ome_xml(SignificantBits=10)),
        "declares 10 significant bits",
    ),
    "elsewhere.ome.tif": (
        lambda path: write_channel_pages(path, files.make_ome_xml(EXTERNAL_LINKS)),
        "outside its",
    ),
    "future.zarr": (
        lambda path: files.write_zarr(path, ("", LABEL, 1), version="0.9"),
        "version 0.9",
    ),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_open_slide_rejects_unsupported_file_with_reason(tmp_path, name):
    write, reason = UNSUPPORTED_FILES[name]
    write(tmp_path / name)
    with pytest.raises(wsi.SlideError, match=reason):
        wsi.open_slide(tmp_path / name).plane().read()


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_icc_profile_is_applied(tmp_path, name):
    profile = files.make_icc_profile(1.8)
    stored = files.convert_to_profile(FIELD, profile)
    Image.fromarray(stored).save(tmp_path / name, icc_profile=profile)
    assert abs(stored - FIELD.astype(int)).mean() > 5
    assert_slide_matches(wsi.open_slide(tmp_path / name, source_mpp=0.5), FIELD, tolerance=0.6)
