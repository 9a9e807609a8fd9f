"""Randomized test that a real field in any TIFF layout is read correctly or rejected.

The environment variable WSI_LAYOUTS sets the number of layouts.
"""

import os
import random
from dataclasses import dataclass

import numpy as np
import openslide
import pytest
import tifffile

import wsi
from tests.slides import slide_files as files
from wsi.imaging.boxes import Box
from wsi.slides.slide import make_array_plane

CHOICES = {
    "container": ["tiff", "bigtiff", "svs", "ome", "philips", "qptiff"],
    "compression": [None, "lzw", "zlib", "zstd", "packbits", "png", "jpeg", "jpeg2000", "webp"],
    "color": ["rgb", "rgb", "ycbcr", "ycbcr", "alpha", "unspecified", "16 bits", "cmyk"],
    "planar": ["contig", "contig", "separate", "pages"],
    "tile": [None, (64, 64), (240, 240), (256, 256), (48, 128), (512, 512)],
    "padding": [False, True],
    "levels": [(1,), (1, 2), (1, 4), (1, 2, 4)],
    "byteorder": ["<", ">"],
    "label": [None, "first", "last"],
}


@dataclass
class Layout:
    container: str
    compression: str | None
    color: str
    planar: str
    tile: tuple[int, int] | None
    padding: bool
    levels: tuple[int, ...]
    byteorder: str
    label: str | None

    @classmethod
    def from_seed(cls, seed):
        generator = random.Random(seed)
        while True:
            layout = cls(**{name: generator.choice(options) for name, options in CHOICES.items()})
            if layout.is_valid():
                return layout

    @property
    def has_extra_sample(self):
        return self.color in ("alpha", "unspecified")

    def is_valid(self):
        is_vendor_format = self.container in ("svs", "philips", "qptiff")
        # These combinations are invalid in the format, or tifffile cannot write them.
        return not (
            (self.compression, self.color, self.byteorder) == ("png", "16 bits", ">")
            or (self.compression == "jpeg" and self.planar == "contig" and self.has_extra_sample)
            or (is_vendor_format and (self.label == "first" or not self.tile))
            or (self.padding and not self.tile)
            or (self.planar == "pages" and self.container not in ("ome", "tiff"))
            or (self.planar == "pages" and self.color not in ("rgb", "16 bits"))
            or (self.compression == "webp" and self.planar != "contig")
            or (self.compression in ("webp", "jpeg") and self.color in ("16 bits", "cmyk"))
            or (self.compression == "webp" and self.color == "unspecified")
        )

    @property
    def expected_error(self):
        """The expected error message fragment, or None if the layout must be readable."""
        if self.color == "cmyk":
            return "SEPARATED"
        if self.planar == "pages" and self.container == "tiff":
            return "not declared as channels"
        return None

    def encode_samples(self, rgb):
        interleaved_jpeg = self.compression == "jpeg" and self.planar == "contig"
        opaque_alpha = np.full(rgb.shape[:2], 255, "u1")
        samples, options = {
            "rgb": (rgb, {"photometric": "rgb"}),
            "ycbcr": (files.to_ycbcr(rgb), {"photometric": "ycbcr"}),
            "alpha": (np.dstack([rgb, opaque_alpha]), {"photometric": "rgb", "extrasamples": [2]}),
            "unspecified": (
                np.dstack([rgb, ~opaque_alpha]),
                {"photometric": "rgb", "extrasamples": [0]},
            ),
            "16 bits": (rgb.astype("u2") * 257, {"photometric": "rgb"}),
            "cmyk": (np.dstack([~rgb, ~opaque_alpha]), {"photometric": "separated"}),
        }[self.color]
        options["compressionargs"] = {
            "jpeg": {"level": 98},
            "jpeg2000": {"reversible": True, "mct": self.color == "rgb"},
            "webp": {"lossless": True, "method": 0},
        }.get(self.compression)
        if interleaved_jpeg and self.color in ("rgb", "ycbcr"):
            options["compressionargs"]["outcolorspace"] = self.color
        if self.planar == "pages":
            return np.moveaxis(samples, 2, 0), options | {"photometric": "minisblack"}
        if self.planar == "separate":
            samples = np.moveaxis(samples, 2, 0)
        return samples, options | {"planarconfig": self.planar}

    def make_page_options(self, factor):
        if self.container == "qptiff":
            image_type = "ReducedResolution" if factor > 1 else "FullResolution"
            return files.make_qptiff_options(image_type) | files.make_resolution_options(factor / 2)
        if self.container == "svs":
            return {"description": f"{files.APERIO}|MPP = 0.5"}
        if factor > 1:
            return {"subfiletype": 1}
        if self.container == "philips":
            return {
                "software": "Philips DP v1.0",
                "description": files.make_philips_xml(self.levels),
            }
        if self.container == "ome":
            sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
            return {"metadata": sizes, "subifds": len(self.levels) - 1}
        return files.make_resolution_options(0.5)

    def write_file(self, path, rgb):
        is_ome, is_bigtiff = self.container == "ome", self.container == "bigtiff"
        label = {"metadata": {"Name": "label"}} if is_ome else {"metadata": None}
        with tifffile.TiffWriter(
            path, ome=is_ome, bigtiff=is_bigtiff, byteorder=self.byteorder
        ) as tiff:
            if self.label == "first":
                tiff.write(files.LABEL, **label)
            for factor in self.levels:
                level = files.downsample_image(rgb, factor)
                if self.padding and factor > 1:
                    shape = -(-np.array(level.shape[:2]) // self.tile) * self.tile
                    level = files.pad_image(level, shape)
                samples, options = self.encode_samples(level)
                options |= {"tile": self.tile, "rowsperstrip": 32, "compression": self.compression}
                samples = np.ascontiguousarray(samples)
                tiff.write(samples, **{"metadata": None} | options | self.make_page_options(factor))
            if self.label == "last":
                tiff.write(files.LABEL, **label)


@pytest.fixture(scope="module")
def field(data_directory):
    return tifffile.imread(data_directory / "formats/CMU-1-Small-Region.svs")[
        1500:2023, 700:1301
    ].copy()


def read_reference_pixels(path, layout, shape):
    """Return full resolution from OpenSlide or tifffile, as the reference for lossy layouts."""
    is_interleaved = layout.planar == "contig" and layout.byteorder == "<"
    if is_interleaved and layout.tile and layout.label != "first":
        return np.asarray(openslide.OpenSlide(path).read_region((0, 0), 0, shape[1::-1]))[..., :3]
    samples = tifffile.imread(path, series=int(layout.label == "first"))
    return samples if layout.planar == "contig" else np.moveaxis(samples, 0, 2)[..., :3]


@pytest.mark.parametrize("seed", range(int(os.environ.get("WSI_LAYOUTS", 40))))
def test_random_layout_is_decoded_or_rejected_with_reason(field, tmp_path, seed, caplog):
    layout, path = Layout.from_seed(seed), tmp_path / "field.tif"
    layout.write_file(path, field)
    if layout.expected_error:
        with pytest.raises(wsi.SlideError, match=layout.expected_error):
            wsi.open_slide(path)
        return
    slide = wsi.open_slide(path)
    assert (slide.height, slide.width, slide.mpp) == (*field.shape[:2], 0.5), layout
    rgb = slide.plane().read()
    error = abs(rgb - field.astype(int))
    if layout.compression != "jpeg":
        assert error.max() <= 2 * (layout.color == "ycbcr"), layout
    elif layout.color == "ycbcr" and layout.planar == "separate":
        assert error.mean() < 2, layout
    else:
        assert error.mean() < 6, layout
        np.testing.assert_array_equal(
            rgb, read_reference_pixels(path, layout, field.shape), str(layout)
        )
    for mpp in (1.0, 2.0, 4.0):
        expected = make_array_plane(field, 0.5, mpp).read()[:-1, :-1]
        actual = slide.plane(mpp).read(Box.from_shape(expected.shape))
        assert abs(actual - expected.astype(int)).mean() < 1.5 + 5 * (error.max() > 2), (
            layout,
            mpp,
        )
    assert "differs" not in caplog.text, layout
    path.unlink()
