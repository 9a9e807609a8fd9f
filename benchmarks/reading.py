"""Benchmarks of slide reading: our decoder against libraries, Zarr overhead, and ICC profiles.

Usage: python -m benchmarks.reading [speed] [commands] [profiles]

Times are CPU seconds: the minimum of several interleaved runs.
"""

import sys
import time

import numpy as np
import openslide
import skimage.transform
import tifffile
import tiffslide

import wsi
from benchmarks.common import KIDNEY, PANCREAS, measure_command, print_row, reset_scratch_directory
from tests.slides import slide_files
from wsi.imaging.boxes import Box
from wsi.slides import level_validation, zarr_view
from wsi.slides.readers import color, formats
from wsi.slides.readers.source import downsample_by_averaging
from wsi.slides.slide import make_array_plane

# Patches Plane.read to index the plane's Zarr array, whose chunks use the original method.
THROUGH_ZARR = """
import numpy as np
from wsi.slides import plane, zarr_view
class Direct:
    def __init__(self, plane): self.shape, self.plane = plane.shape, plane
    def read(self, box): return direct(self.plane, box)
def read(self, box=None):
    box, chunk = box or self.box, zarr_view.choose_chunk_shape(self.header.tile)
    rgb, inside = np.full((*box.shape, 3), 255, np.uint8), box & self.box
    array = zarr_view.make_plane_array(Direct(self), chunk)
    rgb[inside.get_relative_slices(box)] = array[inside.slices]
    return rgb
direct, plane.Plane.read = plane.Plane.read, read
"""
IN_THREADS = """
import distributed, wsi
client = distributed.Client(
    processes=False, protocol="tcp", host="127.0.0.1", dashboard_address="127.0.0.1:0",
    n_workers=1, threads_per_worker=1,
)
"""


def write_typical_svs():
    """Write real H&E in Aperio's layout: 240 px RGB JPEG tiles at downsamples 1, 4 and 16."""
    directory = reset_scratch_directory("reading")
    directory.mkdir()
    rgb = wsi.open_slide(PANCREAS).plane().read(Box.from_shape((8192, 8192)).translate(7168, 4096))
    jpeg = {"compression": "jpeg", "compressionargs": {"level": 70, "outcolorspace": "rgb"}}
    tiled = {"tile": (240, 240), "description": f"{slide_files.APERIO}|MPP = 0.499", **jpeg}
    pages = [(slide_files.downsample_image(rgb, factor), tiled) for factor in (1, 4, 16)]
    pages.insert(1, (pages[-1][0], tiled | {"tile": None}))
    return slide_files.write_pages(directory / "ordinary.svs", *pages)


def compare_variants(title, variants, repeats=5):
    """Print the minimum time of each of `variants`, relative to the first.

    Each variant is a function that returns its CPU time in seconds.
    """
    times = np.min(
        [[run_variant() for run_variant in variants.values()] for _ in range(repeats)], 0
    )
    for name, seconds in zip(variants, times.tolist(), strict=True):
        print_row(title, name, seconds, f"{seconds / times[0] - 1:+.0%}")


def make_call_timer(action):
    def measure_cpu_time():
        start = time.process_time()
        action()
        return time.process_time() - start

    return measure_cpu_time


def make_script_timer(script):
    def measure_cpu_time():
        return measure_command(
            sys.executable, "-c", f"out = {str(reset_scratch_directory('reading/out'))!r}\n{script}"
        ).cpu_s

    return measure_cpu_time


def benchmark_decoding(path):
    slide = wsi.open_slide(path)
    boxes = [box.expand(64) for box in Box(2048, 2048, 6144, 6144).iterate_blocks(2048)]

    def make_box_timer(read):
        return make_call_timer(lambda: [read(box) for box in boxes])

    def make_library_timer(library):
        # A new handle each time, so that no tile comes from a cache.
        return make_box_timer(
            lambda box: library(path).read_region((box.left, box.top), 0, box.shape[::-1])
        )

    for mpp in (None, 0.5):
        plane = slide.plane(mpp)
        chunked = zarr_view.make_plane_array(plane, zarr_view.choose_chunk_shape(slide.header.tile))
        variants = {
            "Plane.read": make_box_timer(plane.read),
            "Zarr": make_box_timer(lambda box, array=chunked: array[box.slices]),
        }
        if mpp is None:
            variants |= {"tiffslide": make_library_timer(tiffslide.TiffSlide)}
            variants |= {"OpenSlide": make_library_timer(openslide.OpenSlide)}
        compare_variants(f"4 tiles of 2176 px, {f'at {mpp} µm' if mpp else 'as scanned'}", variants)
    rgb = slide.plane().read(boxes[0])
    variants = {
        "ours": make_call_timer(lambda: make_array_plane(rgb, 0.46, 0.5).read()),
        "scikit-image": make_call_timer(
            lambda: skimage.transform.rescale(rgb, 0.92, 3, channel_axis=2)
        ),
    }
    compare_variants("Resample a tile", variants, 2)
    variants = {
        "ours": make_call_timer(lambda: downsample_by_averaging(rgb, 2)),
        "scikit-image": make_call_timer(
            lambda: skimage.transform.downscale_local_mean(rgb, (2, 2, 1))
        ),
    }
    compare_variants("Halve a tile", variants)
    convert = color.make_srgb_converter(slide_files.make_icc_profile(1.8))
    compare_variants(
        "Apply a matrix profile to a tile", {"LittleCMS": make_call_timer(lambda: convert(rgb))}
    )
    source, overview = formats.open_source(slide.url, slide.identity), slide.plane(2.0).read()

    def validate_level():
        source.level_validity.clear()
        assert level_validation.is_level_valid(source, 1) and level_validation.is_level_valid(
            source, 1, overview
        )

    compare_variants(
        "Validate the level used for the mask", {"ours": make_call_timer(validate_level)}
    )


def benchmark_commands(path):
    def make_info_timer(setup_code):
        arguments = f"import sys; sys.argv = ['wsi', 'info', {str(path)!r}]"
        return make_script_timer(f"{arguments}; {setup_code}; from wsi.cli import main; main()")

    pixel_size = "import tiffslide; tiffslide.TiffSlide(sys.argv[2]).properties"
    compare_variants(
        "wsi info",
        {"ours": make_info_timer("pass"), "pixel size by tiffslide": make_info_timer(pixel_size)},
    )
    for name, run in {
        "map_tiles, mean color": "wsi.map_tiles(lambda t: int(t.rgb[::8, ::8].mean()), {!r}, out,",
        "mvd": "wsi.measure_mvd({!r}, out,",
    }.items():
        script = IN_THREADS + run.format(str(KIDNEY if name == "mvd" else path)) + " client=client)"
        variants = {
            "Plane.read": make_script_timer(script),
            "Zarr": make_script_timer(THROUGH_ZARR + script),
        }
        compare_variants(name, variants, 3)


def benchmark_profiles(_):
    """Analyze real fields converted to the color spaces of synthetic scanner profiles."""
    directory = reset_scratch_directory("profiles")
    directory.mkdir()
    fields = {
        "he": wsi.open_slide(PANCREAS)
        .plane(0.5)
        .read(Box.from_shape((2048, 2048)).translate(10240, 6144)),
        "cd34": wsi.open_slide(KIDNEY).plane(0.5).read(Box(2200, 3600, 4248, 5648)),
    }
    for name, rgb in fields.items():
        versions = {"srgb": (rgb, None)}
        for gamma in (1.0, 1.8, 2.2):
            profile = slide_files.make_icc_profile(gamma)
            stored = slide_files.convert_to_profile(rgb, profile)
            versions[f"gamma-{gamma}-ignored"] = stored, None
            versions[f"gamma-{gamma}-applied"] = stored, profile
        (directory / name).mkdir()
        for version, (pixels, profile) in versions.items():
            options = slide_files.TILED | slide_files.make_resolution_options(0.5)
            tifffile.imwrite(
                directory / name / f"{version}.tif", pixels, iccprofile=profile, **options
            )
    for name, analysis, columns in [
        ("he", wsi.segment_nuclei, ["n_nuclei", "tissue_mm2"]),
        ("cd34", wsi.measure_mvd, ["mvd_per_mm2", "area_fraction"]),
    ]:
        summary = analysis(
            directory / name, directory / f"{name}-out", no_report=True, workers=1
        ).summary
        for values in summary[["slide", *columns]].itertuples(index=False):
            print_row(name, *values)


if __name__ == "__main__":
    benchmarks = {
        "speed": benchmark_decoding,
        "commands": benchmark_commands,
        "profiles": benchmark_profiles,
    }
    svs = write_typical_svs()
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name](svs)
