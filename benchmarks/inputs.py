"""Large inputs, built once from real tiles. Repeated tiles share an offset, to save space."""

import itertools
from functools import partial

import cv2
import imagecodecs
import numpy as np
import tifffile
from PIL import Image

import wsi
from benchmarks.common import DATA, KIDNEY, SCRATCH
from wsi.imaging.boxes import Box

TILE_SIZE = 256


def load_dense_nuclei_pattern():
    return np.pad(
        np.asarray(Image.open(DATA / "slides/dense-nuclei-0.5mpp.jpg"))[:2048, :2048],
        ((0, 48), (0, 48), (0, 0)),
        "reflect",
    )[:2048, :2048]


def load_kidney_pattern():
    return np.tile(wsi.open_slide(KIDNEY).plane(0.5).read(Box(2200, 3600, 3224, 5648)), (2, 1, 1))


def load_core_pattern():
    path = DATA / "gleason/zurich-cores/images/ZT80_38_A_1_13.jpg"
    rgb = wsi.open_slide(path, source_mpp=0.23).plane(0.5).read()
    return cv2.copyMakeBorder(rgb, 311, 311, 311, 311, cv2.BORDER_CONSTANT, value=(232, 227, 233))


def build_repeated_slide(
    name, load_pattern, shape, mpp=0.5, levels=4, codec="jpeg", filled_fraction=1.0
):
    """Return the path of a cached TIFF of `shape` that repeats the image from `load_pattern()`.

    Tiles beyond `filled_fraction` of the height or width are empty.
    """
    path = SCRATCH / f"inputs/{name}.tif"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    rgb = cv2.resize(
        load_pattern(), None, fx=0.5 / mpp, fy=0.5 / mpp, interpolation=cv2.INTER_CUBIC
    )
    encode = {
        "jpeg": lambda tile: imagecodecs.jpeg_encode(tile, level=85),
        "jpeg2000": lambda tile: imagecodecs.jpeg2k_encode(tile, level=40, codecformat="j2k"),
    }[codec]
    periods = []
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for level in range(levels):
            rgb = np.tile(rgb, (max(TILE_SIZE // len(rgb), 1),) * 2 + (1,))
            period, size = len(rgb) // TILE_SIZE, [side // 4**level for side in shape]
            grid = [-(-side // TILE_SIZE) for side in size]
            tiles = (
                encode(
                    np.ascontiguousarray(
                        rgb[
                            row * TILE_SIZE : (row + 1) * TILE_SIZE,
                            column * TILE_SIZE : (column + 1) * TILE_SIZE,
                        ]
                    )
                )
                if max(row, column) < period
                else b""
                for row, column in itertools.product(*map(range, grid))
            )
            tiff.write(
                tiles,
                shape=(*size, 3),
                dtype="u1",
                tile=(TILE_SIZE, TILE_SIZE),
                compression=codec,
                photometric="rgb" if codec != "jpeg" else "ycbcr",
                subfiletype=int(level > 0),
                resolution=(1e4 / mpp / 4**level,) * 2,
                resolutionunit="centimeter",
                metadata=None,
            )
            periods.append((period, grid))
            rgb = cv2.resize(rgb, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page, (period, grid) in zip(list(tiff.pages), periods, strict=True):
            rows, columns = np.indices(grid)
            source_indices = (rows % period * grid[1] + columns % period).ravel()
            is_filled = (
                (rows < grid[0] * filled_fraction) & (columns < grid[1] * filled_fraction)
            ).ravel()
            for tag in ("TileOffsets", "TileByteCounts"):
                page.tags[tag].overwrite(
                    (np.array(page.tags[tag].value)[source_indices] * is_filled).tolist(), dtype="Q"
                )
    return path


def build_small_images(count):
    """Return a cached directory of `count` JPEG images of 256 x 256 pixels."""
    directory, rgb = SCRATCH / f"inputs/{count}-images", load_dense_nuclei_pattern()
    if not directory.exists():
        directory.mkdir(parents=True)
        for i, (y, x) in enumerate(np.random.default_rng(0).integers(0, 1792, (count, 2))):
            Image.fromarray(rgb[y : y + 256, x : x + 256]).save(
                directory / f"{i}.jpg", dpi=(50800, 50800), quality=90
            )
    return directory


# Slides are cached by name, so those that several benchmarks use are defined once, here.
build_dense_slide = partial(build_repeated_slide, "full", load_dense_nuclei_pattern, (8192, 8192))
build_dense_slide_40x = partial(
    build_repeated_slide, "full-40x", load_dense_nuclei_pattern, (16384, 16384), 0.25
)
build_jpeg2000_slide = partial(
    build_repeated_slide, "j2k", load_dense_nuclei_pattern, (8192, 8192), codec="jpeg2000"
)
build_jpeg2000_slide_40x = partial(
    build_repeated_slide,
    "j2k-40x",
    load_dense_nuclei_pattern,
    (16384, 16384),
    0.25,
    codec="jpeg2000",
)
build_vessel_slide = partial(build_repeated_slide, "vessels", load_kidney_pattern, (20000, 20000))
build_small_tma = partial(build_repeated_slide, "tma-20", load_core_pattern, (8192, 10240))
build_large_tma = partial(build_repeated_slide, "tma-200", load_core_pattern, (20480, 40960))


def build_giant_slide(command, side=100_000):
    """Return a 40x slide of `side` pixels per side, filled with tissue that suits `command`."""
    load_pattern = {"mvd": load_kidney_pattern, "nuclei": load_dense_nuclei_pattern}[command]
    return build_repeated_slide(f"giant-{command}-{side}", load_pattern, (side, side), 0.25, 5)
