"""Grading accuracy of the bundled model on other laboratories, other organs and synthetic cores.

Arguments select benchmarks: laboratories, specimens, organs, synthetic, adaptation.
"""

import sys
from collections import Counter

import numpy as np
import pandas as pd
import tifffile
from PIL import Image

import wsi
from benchmarks.common import DATA, RELEASE_DIRECTORY, SCRATCH, print_row, reset_scratch_directory
from tools.grade_labels import read_label_table, read_manifest
from wsi.grading import organ
from wsi.imaging import stains

BACKGROUND = (232, 228, 233)
CORE_SIDE_PX, CORE_RADIUS_PX = 1376, 600


def grade_table(table, **options):
    """Return `table`, which has the columns image and mpp, joined with the grades of its images."""
    SCRATCH.mkdir(parents=True, exist_ok=True)
    table[["image", "mpp"]].to_csv(manifest := SCRATCH / "grade-images.csv", index=False)
    results = wsi.grade(manifest, reset_scratch_directory("grades"), no_report=True, **options)
    slides = table["image"].map(lambda path: path.rpartition("/")[2].rpartition(".")[0])
    return table.assign(slide=slides)[["slide", *{"label", "organ"} & set(table)]].merge(
        results.grades, on="slide"
    )


def count_outcomes(grades):
    """Return the rates of benign called cancer, of cancer called benign, and of decisions."""
    is_cancer, group = grades["label"] != "benign", grades["grade_group"].astype(float)
    return (group > 0)[~is_cancer].mean(), (group == 0)[is_cancer].mean(), group.notna().mean()


def benchmark_laboratories():
    print_row("set", "benign called cancer", "cancer called benign", "decided", "not prostate")
    for name in ("tma-crops", "rings-fields"):
        grades = grade_table(read_label_table(f"gleason/{name}", name))
        rejected_count = (grades["needs_review"] == organ.REVIEW_REASON).sum()
        print_row(name, *count_outcomes(grades), f"{rejected_count} of {len(grades)}")


def benchmark_specimens():
    columns = ["slide", "gleason_score", "suggested_score", "needs_review", "percent_pattern_4"]
    for path, mpp in (("zurich-cores/images", 0.23), ("panda-biopsy/biopsy.tiff", 0.486)):
        results = wsi.grade(DATA / "gleason" / path, reset_scratch_directory("grades"), mpp=mpp)
        for cells in results.grades[columns].to_numpy():
            print_row(*cells)
    mask = tifffile.imread(DATA / "gleason/panda-biopsy/mask.tiff")[..., 0]
    windows, half = results["biopsy"].table("features"), round(86 / 0.486)
    areas = np.array(
        [
            np.bincount(
                mask[max(y - half, 0) : y + half, max(x - half, 0) : x + half].flat, None, 6
            )
            for x, y in windows[["x", "y"]].to_numpy(int)
        ]
    )
    is_cancer = areas[:, 3:].sum(1) > 0.25 * areas[:, 1:].sum(1)
    is_correct = windows[["p_3", "p_4", "p_5"]].to_numpy().argmax(1) == areas[:, 3:].argmax(1)
    print_row(
        f"biopsy's {is_cancer.sum()} cancer windows, pattern right", is_correct[is_cancer].mean()
    )


def benchmark_organs():
    print_row("set", "organ", "images", "graded", "not prostate", "with the model of 0.2.0")
    for name in ("monuseg-test", "consep-test", "brca-test", "puma-validation"):
        table = read_manifest(DATA / f"nuclei/{name}/manifest.csv")
        table = table.assign(organ=np.where(table.get("organ") == "prostate", "prostate", "other"))
        grades = grade_table(table).assign(
            previous=grade_table(table, model=RELEASE_DIRECTORY / "wsi/models/grade.model")[
                "status"
            ]
        )
        for organ_name, rows in grades.groupby("organ"):
            is_rejected = rows["needs_review"] == organ.REVIEW_REASON
            counts = (rows["status"] == "graded", is_rejected, rows["previous"] == "graded")
            print_row(name, organ_name, len(rows), *map(sum, counts))


def read_patches(name):
    """Return the images of a set at 0.5 µm per pixel, cropped to one window, by label."""
    table = read_label_table(f"gleason/{name}", name)
    return {
        label: [
            wsi.open_slide(row.image, source_mpp=float(row.mpp)).plane(0.5).read()[:344, :344]
            for row in rows.itertuples()
        ]
        for label, rows in table.groupby("label")
    }


def build_mosaic(patches, rng):
    rotated = [np.rot90(patches[rng.integers(len(patches))], rng.integers(4)) for _ in range(16)]
    return np.vstack([np.hstack(rotated[offset : offset + 4]) for offset in range(0, 16, 4)])


def build_synthetic_core(first, second, rng):
    """Build a 0.6 mm disc from 4 x 4 patches, with `second` in the right 30% of its area."""
    y, x = np.indices((CORE_SIDE_PX, CORE_SIDE_PX)) - CORE_SIDE_PX // 2
    is_second = (x > 0.32 * CORE_RADIUS_PX)[..., None]
    core = np.where(is_second, build_mosaic(second, rng), build_mosaic(first, rng))
    core[np.hypot(y, x) > CORE_RADIUS_PX] = BACKGROUND
    return core


def is_expected_score(score, first, second):
    if second == "benign":
        return score == "benign"
    return "+" in score if first in ("benign", "cancer") else score == f"{first}+{second}"


def benchmark_synthetic():
    rng = np.random.default_rng(0)
    mixtures = {
        "zurich-patches": ["benign benign"] * 3
        + ["benign 3", "benign 4", "3 3", "4 4", "5 5", "3 4", "4 3"],
        "tma-crops": ["benign benign"] * 3 + ["benign cancer", "cancer cancer"],
    }
    print_row("patches", "70% and 30%", "right", "review", "wrong")
    for name, kinds in mixtures.items():
        patches, directory = read_patches(name), reset_scratch_directory("synthetic")
        directory.mkdir()
        for index, kind in enumerate(kinds * 10):
            core = build_synthetic_core(*(patches[label] for label in kind.split()), rng)
            core = stains.scale_stain_density(core, rng.uniform(0.7, 1.3), BACKGROUND)
            Image.fromarray(core).save(directory / f"{index:03}.bmp")
        results = wsi.grade(directory, reset_scratch_directory("grades"), mpp=0.5, no_report=True)
        scores = results.grades.sort_values("slide")["gleason_score"]
        counts = Counter(
            (kind, None if pd.isna(score) else is_expected_score(score, *kind.split()))
            for kind, score in zip(kinds * 10, scores, strict=True)
        )
        for kind in dict.fromkeys(kinds):
            print_row(name, kind, *(counts[kind, outcome] for outcome in (True, None, False)))


def benchmark_adaptation():
    """Adapt the bundled model on 60 TMA crops, and grade the other 90."""
    table, rates = read_label_table("gleason/tma-crops", "tma-crops"), []
    before = grade_table(table)
    for seed in range(3):
        is_reviewed = np.random.default_rng(seed).permutation(len(table)) < 60
        table[is_reviewed].to_csv(labels := SCRATCH / "reviewed.csv", index=False)
        wsi.train("grade", labels, model := SCRATCH / "adapted.model", adapt=True, overwrite=True)
        after = grade_table(table[~is_reviewed], model=model)
        rates.append([count_outcomes(before[~is_reviewed]), count_outcomes(after)])
    for name, values in zip(("before", "after"), np.mean(rates, 0), strict=True):
        print_row(name, *values)


BENCHMARKS = {
    "laboratories": benchmark_laboratories,
    "specimens": benchmark_specimens,
    "organs": benchmark_organs,
    "synthetic": benchmark_synthetic,
    "adaptation": benchmark_adaptation,
}

if __name__ == "__main__":
    for selected in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[selected]()
