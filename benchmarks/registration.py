"""The accuracy, the review decisions and the CPU time of `wsi.register`.

The error of a pair is its median landmark error, as a percentage of the fixed image's diagonal.
The time is that of one call on one thread, including reading both files. Arguments select among:
real, perturbed, synthetic, unrelated, pyramid, points.
"""

import time

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

import wsi
from benchmarks import registration_cases as cases
from benchmarks.common import (
    PANCREAS,
    measure_cpu_seconds,
    print_row,
    reset_scratch_directory,
    select_cases,
)

PAIRS = {
    "real": lambda: cases.generate_real_pairs(cases.LUNG, cases.FINE_LUNG, cases.GUT, cases.KIDNEY),
    "perturbed": cases.generate_perturbed_pairs,
    "synthetic": cases.generate_synthetic_pairs,
    "unrelated": cases.generate_unrelated_pairs,
}


def open_image(image, path):
    cv2.imwrite(str(path), image.rgb[..., ::-1])
    return wsi.open_slide(path, source_mpp=image.mpp)


def measure_pair(names, fixed, moving, fixed_points, moving_points):
    """Register two slides, print their row, and return the error, time, score and acceptance."""
    start = time.process_time()
    registration = wsi.register(fixed, moving)
    cpu_s, error = time.process_time() - start, np.nan
    if fixed_points is not None and moving_points is not None:
        offsets = registration.transform.transform_points(moving_points) - fixed_points
        error = 100 * np.nanmedian(np.hypot(*offsets.T)) / np.hypot(fixed.height, fixed.width)
    decision = (registration.needs_review or "accepted").split(" (")[0]
    print_row(*names, float(error), cpu_s, registration.score, decision)
    return error, cpu_s, registration.score, not registration.needs_review


def measure_set(name, directory):
    rows = []
    for index, pair in enumerate(PAIRS[name]()):
        slides = [
            open_image(image, directory / f"{name}-{index}-{role}.png")
            for role, image in enumerate(pair)
        ]
        points = [None if name == "unrelated" else image.points for image in pair]
        rows.append(measure_pair([image.name for image in pair], *slides, *points))
    errors, times, scores, is_accepted = np.transpose(rows)
    summary = f"{name}: {is_accepted.sum():.0f} of {len(rows)} accepted"
    if np.isfinite(errors).any():
        summary += f"; error median {np.nanmedian(errors):.2f}%, maximum {np.nanmax(errors):.2f}%"
    print(f"{summary}; scores {scores.min():.1f} to {scores.max():.1f}; ", end="")
    print(f"CPU median {np.median(times):.1f} s, maximum {times.max():.1f} s\n")


def measure_pyramid(directory):
    """Register a restained, deformed overview to the whole-slide pyramid that it was made from."""
    slide, overview = wsi.open_slide(PANCREAS), cases.read_overview("pancreas")
    downsample = slide.width / overview.rgb.shape[1]
    image = cases.simulate_other_stain(overview._replace(mpp=slide.mpp * downsample), 0)
    image = cases.perturb_image(image, 0, deformation=0.01)
    moving = open_image(image, directory / "moving.png")
    names = PANCREAS.name, image.name
    measure_pair(names, slide, moving, overview.points * downsample, image.points)


def measure_points(transform):
    points = np.random.default_rng(0).uniform(0, 800, (5_000_000, 2))
    for name, mapping in (("moving to fixed", transform), ("fixed to moving", transform.inverse)):
        cpu_s = measure_cpu_seconds(lambda m=mapping: m.transform_points(points), 1)
        print(f"5 million points, {name}: {cpu_s:.2f} s")


def main():
    cv2.setNumThreads(0)
    threadpool_limits(1)
    (directory := reset_scratch_directory("registration")).mkdir()
    # This call also loads the kernels.
    registration = wsi.register(
        *(open_image(cases.read_section(n), directory / f"{n}.png") for n in cases.LUNG[:2])
    )
    print_row("Fixed", "Moving", "Error, %", "CPU s", "Score", "Decision")
    for name in select_cases(PAIRS):
        measure_set(name, directory)
    if select_cases(["pyramid"]):
        measure_pyramid(directory)
    if select_cases(["points"]):
        measure_points(registration.transform)


if __name__ == "__main__":
    main()
