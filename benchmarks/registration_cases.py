"""Pairs of images for the registration benchmark and tests: real, perturbed and unrelated."""

from functools import cache
from itertools import combinations, pairwise
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd

import wsi
from benchmarks.common import DATA
from wsi.imaging import stains
from wsi.imaging.morphology import apply_gaussian_filter
from wsi.registration.section import compute_densities, find_tissue_mask

LUNG = [f"lesion3-5pc-{stain}" for stain in ("He", "CD31", "Cc10", "Ki67", "proSPC")]
FINE_LUNG = [f"lesion3-10pc-{stain}" for stain in ("He", "CD31", "proSPC")]
KIDNEY = [f"EAS2-{stain}" for stain in ("HE1", "HE2", "CD20", "CD34")]
GUT = [f"BS25-{stain}" for stain in ("HE", "CHR", "SYN")]
WHOLE_SLIDES = {
    "pancreas": "slides/pancreas-he-20x.tif",
    "double-stain": "slides/pancreas-red-brown-20x.tif",
    "kidney": "slides/kidney-cd34-20x.tif",
    "gut": "slides/gut-synaptophysin-20x.tif",
    "prostate": "gleason/panda-biopsy/biopsy.tiff",
    "skin": "formats/CMU-1-Small-Region.svs",
    "frozen": "formats/TCGA-CR-7395-01A-01-TS1.svs",
    "core-1": "gleason/zurich-cores/images/ZT80_38_A_1_1.jpg",
    "core-13": "gleason/zurich-cores/images/ZT80_38_A_1_13.jpg",
}


class Image(NamedTuple):
    name: str
    rgb: np.ndarray
    mpp: float | None
    points: np.ndarray | None = None
    """Landmarks as x, y. Row n is the same point in both images of a pair."""


@cache
def read_section(name):
    row = pd.read_csv(DATA / "serial/manifest.csv", index_col="image").loc[f"images/{name}.jpg"]
    rgb = wsi.open_slide(DATA / "serial" / row.name).plane().read()
    points = None if pd.isna(row.points) else pd.read_csv(DATA / "serial" / row.points).to_numpy()
    return Image(name, rgb, row.mpp, points)


@cache
def read_overview(name):
    """Return an overview of a whole slide, with 200 landmarks on its tissue."""
    rgb = wsi.open_slide(DATA / WHOLE_SLIDES[name]).overview(1600).read()
    points = np.argwhere(find_tissue(rgb))[:, ::-1] + 0.5
    return Image(name, rgb, 8.0, np.random.default_rng(0).choice(points, 200))


def find_tissue(rgb):
    return find_tissue_mask(compute_densities(rgb)[..., 0])


def perturb_image(image, seed, *, deformation=0.0, padding=255):
    """Rotate, flip, rescale and deform `image`, and erase a strip with 20% of its tissue.

    `deformation` is the RMS displacement as a fraction of the diagonal. Odd seeds remove the mpp.
    """
    random, (height, width) = np.random.default_rng(seed), image.rgb.shape[:2]
    scale = 2 ** random.uniform(-0.7, 0.5)
    matrix = cv2.getRotationMatrix2D((0, 0), random.uniform(0, 360), scale)
    matrix[0] *= random.choice([1, -1])
    corners = np.array([(0, 0), (width, 0), (0, height), (width, height)]) @ matrix[:, :2].T
    matrix[:, 2] = -corners.min(0)
    size = np.ptp(corners, 0).astype(int)

    direction, rgb = random.normal(size=2), image.rgb.copy()
    tissue = find_tissue(rgb)
    projections = np.tensordot(direction, np.indices((height, width))[::-1], 1)
    limit = np.quantile(projections[tissue], 0.8)
    rgb[projections > limit] = np.percentile(rgb[::4, ::4], 90, (0, 1))

    amplitude = deformation * np.hypot(height, width) * scale / np.sqrt(2)
    waves = random.normal(size=(2, 4, 2)) * 5 / (scale * np.hypot(height, width))
    phases = random.uniform(0, 2 * np.pi, (2, 4))

    def compute_offsets(xy):
        components = [np.sin(xy @ w.T + p).sum(-1) for w, p in zip(waves, phases, strict=True)]
        return np.stack(components, -1) * amplitude / np.sqrt(2)

    inverse = cv2.invertAffineTransform(matrix)
    xy = np.dstack(np.meshgrid(*map(np.arange, size))) + 0.5
    sources = (xy + compute_offsets(xy)) @ inverse[:, :2].T + inverse[:, 2] - 0.5
    rgb = cv2.remap(
        rgb, sources.astype(np.float32), None, cv2.INTER_LINEAR, None, 0, (padding,) * 3
    )
    points = None
    if image.points is not None:
        points = targets = image.points @ matrix[:, :2].T + matrix[:, 2]
        for _ in range(50):
            points = targets - compute_offsets(points)
        points[image.points @ direction > limit] = np.nan
    return Image(f"{image.name}~{seed}", rgb, None if seed % 2 else image.mpp / scale, points)


def simulate_other_stain(image, seed):
    """Return `image` as a pale hematoxylin stain, with DAB in areas that are unrelated to it."""
    random = np.random.default_rng(seed)
    densities = compute_densities(image.rgb)
    hematoxylin = densities[..., 1] * 0.15 / densities[..., 1][find_tissue(image.rgb)].mean()
    coarse, fine = (
        (noise := apply_gaussian_filter(random.normal(size=hematoxylin.shape), sigma)) / noise.std()
        for sigma in (20, 1.5)
    )
    hematoxylin = apply_gaussian_filter(hematoxylin, 1.5) * np.exp(0.4 * fine)
    dab = (coarse + fine / 2 - 0.5).clip(0, 1) * (densities[..., 0] > 0.05) * 0.6
    rgb = stains.convert_density_to_rgb(
        hematoxylin[..., None] * stains.HEMATOXYLIN + dab[..., None] * stains.DAB, (242,) * 3
    )
    return image._replace(name=f"{image.name}-restained", rgb=rgb)


def replace_interior(image, texture):
    """Return the outline of `image`, filled with the RGB `texture`."""
    height, width = image.rgb.shape[:2]
    filling = np.pad(texture, ((0, height), (0, width), (0, 0)), "symmetric")[:height, :width]
    rgb = np.where(find_tissue(image.rgb)[..., None], filling, image.rgb)
    return Image(f"{image.name}-refilled", rgb, image.mpp)


def split_image(image):
    """Return the two halves of the tissue of `image`, which share no structure."""
    indices = np.argwhere(find_tissue(image.rgb))
    axis = indices.std(0).argmax()
    halves = np.split(image.rgb, [int(np.median(indices[:, axis]))], axis)
    return [
        Image(f"{image.name}-half-{index}", np.ascontiguousarray(half), image.mpp)
        for index, half in enumerate(halves)
    ]


def generate_real_pairs(*series):
    for names in series:
        yield from combinations(map(read_section, names), 2)


def generate_perturbed_pairs():
    pairs = generate_real_pairs(LUNG, FINE_LUNG, GUT)
    for seed, (fixed, moving) in enumerate(pairs):
        yield fixed, perturb_image(moving, seed, padding=0 if seed % 3 == 2 else 255)


def generate_synthetic_pairs():
    for seed, image in enumerate(map(read_overview, WHOLE_SLIDES)):
        yield image, perturb_image(image, seed, deformation=0.01)
        yield image, perturb_image(simulate_other_stain(image, seed), seed + 101, deformation=0.01)


def generate_unrelated_pairs():
    """Yield pairs of other organs, then pairs with the same texture, outline or TMA layout."""
    sections = list(map(read_section, [LUNG[0], LUNG[2], KIDNEY[0], KIDNEY[3], GUT[0], GUT[2]]))
    for fixed, moving in combinations(sections, 2):
        if fixed.name[:4] != moving.name[:4]:
            yield fixed, moving
    overviews = list(map(read_overview, WHOLE_SLIDES))
    yield read_overview("core-1"), read_overview("core-13")
    yield from (
        (read_overview("prostate"), read_section(name)._replace(mpp=None)) for name in KIDNEY
    )
    yield from map(split_image, [*sections, *overviews])
    for index, image in enumerate([*sections[2:], *overviews]):
        texture = read_overview(("core-1", "core-13")[index % 2]).rgb[400:1200, 400:1200]
        if not image.name.startswith("core"):
            yield image, replace_interior(image, cv2.pyrDown(texture))
    microarrays = [
        Image(path.stem, wsi.open_slide(path).plane().read(), None)
        for path in sorted((DATA / "tma/images").iterdir())
    ]
    yield from pairwise(microarrays)
