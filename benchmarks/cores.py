"""Accuracy of de-arraying on real overviews, and of core labels on distorted phantoms."""

from scipy.spatial import KDTree

import wsi
from benchmarks.common import DATA, measure_cpu_seconds, reset_scratch_directory, run_scorer
from wsi.phantoms.tma import generate_tma_phantom
from wsi.tma.dearray import find_grid

SEEDS = range(5000, 5200)


def score_real_overviews():
    output_directory = reset_scratch_directory("cores")
    wsi.dearray(DATA / "tma/images", output_directory)
    print(run_scorer("score_cores", DATA / "tma/truth", output_directory))
    overviews = [wsi.open_slide(path).overview().read() for path in (DATA / "tma/images").iterdir()]
    cpu_seconds = [measure_cpu_seconds(lambda rgb=rgb: find_grid(rgb), 1) for rgb in overviews]
    print(f"slowest: {max(cpu_seconds):.2f} CPU s")


def score_phantoms():
    core_count = mislabeled_count = missed_count = ambiguous_count = 0
    for phantom in map(generate_tma_phantom, SEEDS):
        grid = find_grid(phantom.rgb)
        detections = grid.cores[~grid.cores["missing"]]
        distance, nearest = KDTree(phantom.centers).query(detections[["x", "y"]])
        is_match = distance < phantom.pitch / 2
        core_count += len(phantom.labels)
        missed_count += len(phantom.labels) - is_match.sum()
        ambiguous_count += grid.is_ambiguous
        if not grid.is_ambiguous:
            positions = detections[["row", "col"]].to_numpy() - 1
            mislabeled_count += (positions != phantom.labels[nearest]).any(1)[is_match].sum()
    print(
        f"{len(SEEDS)} synthetic arrays: {core_count} cores, {mislabeled_count} mislabeled, "
        f"{missed_count} not found, {ambiguous_count} arrays ambiguous"
    )


if __name__ == "__main__":
    score_real_overviews()
    score_phantoms()
