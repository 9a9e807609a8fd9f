"""Vessel counts against model-labelled points and phantoms, and their stability on a real slide.

Command-line arguments select the benchmarks: points, stability, focus, stains and phantoms.
"""

import sys

import cv2
import numpy as np
import pandas as pd
import shapely

import wsi
from benchmarks.common import DATA, KIDNEY, ROOT, SCRATCH, print_row, reset_scratch_directory
from wsi.imaging import stains
from wsi.imaging.boxes import Box
from wsi.phantoms import canvas
from wsi.phantoms.vessels import generate_ring_phantom, generate_vessel_phantom
from wsi.vessels.evaluation import MATCH_DISTANCE_UM, match_outlines

ACINAR, LABELS = DATA / "slides/acinar-cd31-field.jpg", ROOT / "benchmarks/labels"


def analyze_slide(path, **options):
    results = wsi.measure_mvd(path, reset_scratch_directory("vessels"), no_report=True, **options)
    return results.summary.iloc[0], results[path.stem]


def save_variant(rgb, mpp=0.5, quality=92):
    SCRATCH.mkdir(parents=True, exist_ok=True)
    canvas.save_slide(path := SCRATCH / "variant.tif", rgb, mpp, quality)
    return path


def score_matches(vessels, labels, area, mpp):
    """Return the point count, detection count, precision and recall of `vessels`.

    Each vessel matches at most one point. An unmatched vessel counts if its center is in `area`.
    """
    marks = shapely.points(labels[["x", "y"]].to_numpy())
    is_matched = match_outlines(vessels["geometry"].to_numpy(), marks, MATCH_DISTANCE_UM / mpp)
    detected_count = (is_matched | shapely.contains_xy(area, vessels["x"], vessels["y"])).sum()
    return (
        len(marks),
        detected_count,
        is_matched.sum() / detected_count,
        is_matched.sum() / len(marks),
    )


def benchmark_points():
    print_row("fields", "exclude_glomeruli", "points", "found", "precision", "recall")
    for exclude in (True, False):
        summary, results = analyze_slide(KIDNEY, exclude_glomeruli=exclude)
        for name, labels in pd.read_csv(LABELS / "kidney-vessels.csv").groupby("split"):
            x, y, side = labels[["field_x", "field_y", "field_px"]].to_numpy().T
            area = shapely.union_all(shapely.box(x, y, x + side, y + side))
            print_row(
                name,
                exclude,
                *score_matches(results.table("vessels"), labels, area, summary["mpp"]),
            )
        layers = results.map("mvd")[["mvd_per_mm2", "area_fraction"]].to_dataframe()
        print_row("kidney: r of MVD and stained area", layers.corr().iloc[0, 1])
        print_row(
            "kidney", *summary[["mvd_per_mm2", "n_tufts", "tuft_stain_share", "large_stain_share"]]
        )
        vessels = analyze_slide(ACINAR, mpp=0.25, exclude_glomeruli=exclude)[1].table("vessels")
        labels = pd.read_csv(LABELS / "acinar-vessels.csv")
        print_row(
            "acinar", exclude, *score_matches(vessels, labels, shapely.box(0, 0, 2000, 1000), 0.25)
        )


def benchmark_stability():
    slide, measures = wsi.open_slide(KIDNEY), ["mvd_per_mm2", "area_fraction", "tissue_mm2"]
    rgb, summary = slide.plane().read(Box(1000, 0, 5600, slide.width)), analyze_slide(KIDNEY)[0]
    print_row("change", *measures)
    print_row("as scanned", *summary[measures])
    for name, transform in {
        "rotated by 90°": lambda: cv2.rotate(rgb, cv2.ROTATE_90_CLOCKWISE),
        "stain -30%": lambda: cv2.LUT(
            rgb, stains.scale_stain_density(np.arange(256), 0.7, (250.0,))
        ),
        "stain +30%": lambda: cv2.LUT(
            rgb, stains.scale_stain_density(np.arange(256), 1.3, (250.0,))
        ),
    }.items():
        changed = analyze_slide(save_variant(transform(), slide.mpp))[0]
        print_row(name, *(f"{v:+.1%}" for v in changed[measures] / summary[measures] - 1))


def benchmark_focus():
    """Measure real slides with added Gaussian blur, saved as JPEG, against no added blur."""
    images = {
        "kidney": wsi.open_slide(KIDNEY).plane(0.5).read(Box(1600, 3000, 4800, 10000)),
        "acinar": wsi.open_slide(ACINAR, source_mpp=0.25).plane(0.5).read(),
    }
    print_row("image", "blur, µm", "vessels", "MVD", "area fraction", "review reason")
    for name, rgb in images.items():
        baseline = None
        for blur_um in (0, 0.5, 0.75, 1, 1.25, 3):
            blurred = cv2.GaussianBlur(rgb, (0, 0), blur_um / 0.5) if blur_um else rgb
            row = analyze_slide(save_variant(blurred))[0]
            values = np.array([row["n_vessels"] / row["tissue_mm2"], row["area_fraction"]])
            baseline = values if baseline is None else baseline
            changes = (f"{change:+.1%}" for change in values / baseline - 1)
            print_row(name, blur_um, row["n_vessels"], *changes, row["needs_review"])


def benchmark_stains():
    print_row(
        "image", "other_stain_share", "unresolved_stain_share", "needs review", "stain", "fold"
    )
    slides = "kidney-cd34", "kidney-cd20", "gut-synaptophysin", "pancreas-red-brown"
    images = [ACINAR, *sorted((DATA / "nuclei/ki67").glob("*/*.jpg"))]
    for path, mpp in {
        **{DATA / f"slides/{name}-20x.tif": None for name in slides},
        DATA / "slides/tumour-cd31-field.png": 0.5,
        **dict.fromkeys(images, 0.25),
    }.items():
        summary = analyze_slide(path, mpp=mpp)[0]
        fractions = summary[["other_stain_share", "unresolved_stain_share"]]
        print_row(
            path.stem,
            *fractions,
            pd.notna(summary["needs_review"]),
            *summary[["stain", "fold_mm2"]],
        )


def benchmark_phantoms():
    print_row("synthetic seed", "vessels", "count", "MVD", "coverage", "subimage F")
    for seed, density in enumerate((20, 60, 150, 300, 450), 900):
        phantom = generate_vessel_phantom(
            seed, (4000, 4000), per_mm2=density, coverage=0.2 + 0.15 * (seed % 5)
        )
        summary, results = analyze_slide(save_variant(phantom.rgb, quality=75))
        subimages = results.table("subimages")
        truth = phantom.label_subimages(subimages[["y", "x"]].to_numpy(int) - 150, 300)
        predicted, truth = (subimages["p_angiogenesis"] > 0.5)[truth >= 0], truth[truth >= 0] == 1
        coverage = summary["pericyte_coverage"] - phantom.mature.mean()
        f_score = 2 * (predicted & truth).sum() / (predicted.sum() + truth.sum())
        print_row(seed, *compute_errors(summary, phantom), coverage, f_score)
    print_row("synthetic rings per mm²", "vessels", "count", "MVD")
    positions = np.random.default_rng(0).permutation(
        np.mgrid[40:1980:40, 40:1980:40].reshape(2, -1).T
    )
    # The first 144 positions form a cluster of touching rings.
    positions = positions[np.argsort(positions.max(1) > 480, kind="stable")]
    for density in (200, 600, 1000, 1500, 2400):
        phantom = generate_ring_phantom(positions[:density], (2000, 2000))
        print_row(
            density,
            *compute_errors(analyze_slide(save_variant(phantom.rgb, quality=75))[0], phantom),
        )
    print_row("synthetic knot of 144, ring µm", "vessels", "count", "MVD", "needs review")
    for diameter in (7, 8, 9, 10, 10.25, 11, 12, 14):
        cluster = 40 + 2 * diameter * np.mgrid[:12, :12].reshape(2, -1).T
        phantom = generate_ring_phantom(
            np.vstack([cluster, positions[144:344]]), (2000, 2000), diameter
        )
        summary = analyze_slide(save_variant(phantom.rgb, quality=75))[0]
        print_row(diameter, *compute_errors(summary, phantom), pd.notna(summary["needs_review"]))


def compute_errors(summary, phantom):
    count = len(phantom.centers)
    ratio = summary["n_vessels"] / count
    ratios = ratio, ratio * phantom.tissue_mm2 / summary["tissue_mm2"]
    return count, *(f"{ratio - 1:+.1%}" for ratio in ratios)


BENCHMARKS = {
    "points": benchmark_points,
    "stability": benchmark_stability,
    "focus": benchmark_focus,
    "stains": benchmark_stains,
    "phantoms": benchmark_phantoms,
}


def main():
    for part in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[part]()


if __name__ == "__main__":
    main()
