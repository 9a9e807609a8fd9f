"""Single-core time of wsi's image routines and scikit-image's, on the same real image.

The last column is the import time of the scikit-image routine, which each worker would incur.
"""

import subprocess
import sys

import cv2
import numpy as np
import shapely
from PIL import Image
from skimage import color, draw, feature, measure, morphology, segmentation

import wsi
from benchmarks.common import DATA, measure_cpu_seconds, print_row
from wsi.grading import haralick
from wsi.imaging import contours, raster, stains, watershed
from wsi.imaging import morphology as wsi_morphology
from wsi.imaging.boxes import Box
from wsi.nuclei.evidence import compute_stain_evidence, estimate_stain_range
from wsi.nuclei.measure import measure_pixels, measure_shapes
from wsi.nuclei.staining import Staining
from wsi.vessels.subimages import compute_mean_circularity

SIDE = 1024
PROPERTIES = (
    *("area", "centroid", "perimeter_crofton", "solidity", "axis_major_length"),
    *("axis_minor_length", "orientation", "intensity_mean", "intensity_std"),
    *("intensity_min", "intensity_max"),
)
BASE_IMPORTS = "import cv2, numba, numpy, pandas, scipy.spatial, shapely"


def measure_import_seconds(statement):
    """Return the minimum CPU seconds of `statement` in a process that has run `BASE_IMPORTS`."""
    script = (
        f"{BASE_IMPORTS}; import time; start = time.process_time(); {statement}; "
        "print(time.process_time() - start)"
    )
    return min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3))


def generate_cases():
    """Yield (name, wsi callable, scikit-image callable, scikit-image import) for each routine."""
    rgb = np.array(Image.open(DATA / "slides/dense-nuclei-0.5mpp.jpg"))[:SIDE, :SIDE].copy()
    box, glass = Box.from_shape((SIDE, SIDE)), np.array(stains.WHITE, np.float32)
    polygons = wsi.nuclei.segment(rgb, source_mpp=0.5)["geometry"].to_numpy()
    ids = np.arange(len(polygons)) + 1
    labels = raster.rasterize_labels(polygons, box, ids).astype(np.int32)
    boxes = watershed.compute_label_boxes(labels, len(ids))
    outlines = contours.trace_label_outlines(labels, boxes)
    full_mask = np.ones(box.shape, np.bool_)
    inside, depth, _ = compute_stain_evidence(rgb, full_mask, estimate_stain_range(rgb))
    staining = Staining("other")
    inside = np.pad(inside[1:-1, 1:-1], 1)
    mask, gray = labels > 0, cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    window = gray[:172, :172].copy()

    def run_skimage_watershed():
        return segmentation.watershed(65535 - depth, mask=inside > 128)

    def run_skimage_contours():
        return [
            measure.find_contours(np.pad(region.image, 1), 0.5)
            for region in measure.regionprops(labels)
        ]

    def run_skimage_rasterization():
        painted = np.zeros_like(labels)
        for label, polygon in zip(ids, polygons, strict=True):
            x, y = shapely.get_coordinates(polygon).T - 0.5
            painted[draw.polygon(y, x, painted.shape)] = label

    def run_skimage_haralick():
        """Compute the matrices and only five of the thirteen features."""
        levels = window // (256 // haralick.LEVELS)
        windows = np.lib.stride_tricks.sliding_window_view(levels, (haralick.WINDOW,) * 2)
        for window_row in windows[:: haralick.STRIDE, :: haralick.STRIDE]:
            for patch in window_row:
                matrix = feature.graycomatrix(patch.copy(), [1], [0, np.pi / 2], 16, symmetric=True)
                for name in ("contrast", "homogeneity", "energy", "correlation", "entropy"):
                    feature.graycoprops(matrix.sum(3, keepdims=True), name)

    def run_skimage_circularity():
        return measure.regionprops_table(measure.label(mask), properties=PROPERTIES[:3:2])

    yield (
        "watershed",
        lambda: watershed.find_basins(inside, depth, 128.0),
        run_skimage_watershed,
        "segmentation import watershed",
    )
    yield (
        "contours",
        lambda: contours.trace_label_outlines(labels, boxes),
        run_skimage_contours,
        "measure import find_contours, regionprops",
    )
    yield (
        "rasterising",
        lambda: raster.rasterize_labels(polygons, box, ids),
        run_skimage_rasterization,
        "draw import polygon",
    )
    yield (
        "closing, radius 6",
        lambda: wsi_morphology.close_mask(mask, 6),
        lambda: morphology.closing(mask, morphology.disk(6)),
        "morphology import closing",
    )
    yield (
        "removing small objects",
        lambda: wsi_morphology.remove_small_objects(mask, 60),
        lambda: morphology.remove_small_objects(mask, max_size=59, connectivity=2),
        "morphology import remove_small_objects",
    )
    yield (
        "measures of nuclei",
        lambda: (measure_shapes(outlines, 0.5), measure_pixels(outlines, rgb, glass, staining)),
        lambda: measure.regionprops_table(labels, gray, PROPERTIES),
        "measure import regionprops_table",
    )
    yield (
        "circularity",
        lambda: compute_mean_circularity(mask.view(np.uint8)),
        run_skimage_circularity,
        "measure import label, regionprops_table",
    )
    yield (
        "Haralick, one window of 172 px",
        lambda: haralick.compute_sliding_features(window),
        run_skimage_haralick,
        "feature import graycomatrix",
    )
    yield (
        "stain unmixing",
        lambda: (
            stains.compute_density(rgb)
            @ stains.build_unmixing_matrix(stains.HEMATOXYLIN, stains.DAB)
        ),
        lambda: color.separate_stains(rgb, color.hdx_from_rgb),
        "color import separate_stains",
    )


def main():
    cv2.setNumThreads(1)
    print_row(f"CPU ms on {SIDE} x {SIDE} px", "wsi", "scikit-image", "speedup", "import")
    print_row(*["---"] * 5)
    for name, run_wsi, run_skimage, import_clause in generate_cases():
        wsi_ms = 1000 * measure_cpu_seconds(run_wsi)
        library_ms = 1000 * measure_cpu_seconds(run_skimage, 1)
        import_ms = 1000 * measure_import_seconds(f"from skimage.{import_clause}")
        print_row(
            name,
            f"{wsi_ms:.1f}",
            f"{library_ms:.0f}",
            f"{library_ms / wsi_ms:.1f}",
            f"{import_ms:.0f}",
        )


if __name__ == "__main__":
    main()
