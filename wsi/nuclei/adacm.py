"""The adaptive active contour model (Ali et al. 2015): from evidence images to outlines."""

from typing import NamedTuple

import numpy as np

from wsi.imaging import watershed
from wsi.imaging.contours import Outlines
from wsi.nuclei import concavities, levelsets
from wsi.nuclei.evidence import LOGIT_STEP, MAX_DEPTH, ZERO_LOGIT, Evidence
from wsi.nuclei.parameters import NucleiParameters
from wsi.types import Array

_GIANT_UM2 = 450
# The minimum area / ellipse area and minor / major axis ratios of a giant nucleus.
_GIANT_ROUNDNESS = 0.93, 0.65
# Label 0 is the background, and 1 is foreground that belongs to no nucleus.
_NO_NUCLEUS, _FIRST_NUCLEUS = 1, 2
_EXCLUDED = -1
_POINT_SPACING_PX = 0.8


class Initialization(NamedTuple):
    """The watershed label image from which the contours start, and per-label arrays."""

    labels: Array
    boxes: Array
    seed_rows: Array
    """The index of an image row that intersects the nucleus, or `_EXCLUDED`."""
    coupled: Array
    """Whether the label uses the shape prior and may overlap its neighbors."""


def segment_evidence(
    evidence: Evidence, templates: Array, mpp: float, parameters: NucleiParameters
) -> tuple[Outlines, Array]:
    """Return the nucleus outlines, and a mask of those that used the shape prior.

    The border pixels of `evidence` must be background.
    """
    return evolve_contours(
        evidence.inside,
        initialize_contours(evidence, templates, mpp, parameters),
        templates,
        parameters,
    )


def _compute_level(parameters: NucleiParameters) -> float:
    """Convert `parameters.threshold` to an `Evidence.inside` value, midway between two integers."""
    logit = np.log(parameters.threshold / (1 - parameters.threshold))
    return float(np.floor(ZERO_LOGIT + logit / LOGIT_STEP)) + 0.5


def initialize_contours(
    evidence: Evidence, templates: Array, mpp: float, parameters: NucleiParameters
) -> Initialization:
    """Compute the initial label of each nucleus, and which labels are coupled.

    Seeds determine the number of nuclei in a blob. Its concavities and area determine whether it is
    a clump.
    """
    basins = watershed.find_basins(evidence.inside, evidence.depth, _compute_level(parameters))
    peak_depths = evidence.depth.ravel()[basins.peak_pixels]
    blob_ids = watershed.merge_basins(basins.saddles, peak_depths, np.ones(len(peak_depths)))
    is_clump, is_giant = _classify_blobs(evidence, basins, blob_ids, mpp, parameters)
    valley = np.select([is_giant, is_clump], [1.0, parameters.valley], parameters.plain_valley)
    roots = watershed.merge_basins(basins.saddles, peak_depths, valley)
    area_um2 = np.bincount(roots, basins.area, len(roots)) * mpp**2
    seeds = np.flatnonzero(
        (area_um2 >= parameters.min_area_um2) & (peak_depths >= parameters.min_peak * MAX_DEPTH)
    )
    boxes, seed_rows = _label_seeds(basins, roots, seeds, parameters.max_length_um / mpp)
    is_included = seed_rows != _EXCLUDED

    coupled = np.zeros(len(boxes), np.bool_)
    if parameters.prior == "adaptive":
        seeds_in_blob = np.bincount(blob_ids[seeds], minlength=len(blob_ids))
        coupled[_FIRST_NUCLEUS:] = is_clump[seeds] & (seeds_in_blob[blob_ids[seeds]] > 1)
    elif parameters.prior == "always":
        coupled[_FIRST_NUCLEUS:] = True
    initialization = Initialization(basins.labels, boxes, seed_rows, coupled & is_included)
    if parameters.prior == "never":
        return initialization
    is_splittable = is_clump[seeds] & (area_um2[seeds] > parameters.clump_area_um2)
    candidates = _FIRST_NUCLEUS + np.flatnonzero(is_splittable & is_included[_FIRST_NUCLEUS:])
    return _split_labels(initialization, candidates, evidence, templates, mpp, parameters)


def _label_seeds(
    basins: watershed.Basins, roots: Array, seeds: Array, max_length_px: float
) -> tuple[Array, Array]:
    """Relabel `basins` in place with one label per seed. Return the boxes and the seed rows."""
    label_by_basin = np.full(len(roots), _NO_NUCLEUS, np.int32)
    label_by_basin[seeds] = _FIRST_NUCLEUS + np.arange(len(seeds))
    boxes = watershed.remap_labels(basins.labels, label_by_basin[roots], _NO_NUCLEUS + len(seeds))
    seed_rows = np.full(len(boxes), _EXCLUDED, np.int32)
    seed_rows[_FIRST_NUCLEUS:] = basins.peak_pixels[seeds] // basins.labels.shape[1]
    length_px = (boxes[:, 2:] - boxes[:, :2]).max(1)
    seed_rows[length_px > min(max_length_px, levelsets.MAX_SIDE)] = _EXCLUDED
    return boxes, seed_rows


def _split_labels(
    initialization: Initialization,
    candidates: Array,
    evidence: Evidence,
    templates: Array,
    mpp: float,
    parameters: NucleiParameters,
) -> Initialization:
    """Split each of `candidates` in two if the shape prior and the depth both support the cut."""
    inside, depth = evidence.inside, evidence.depth
    labels, boxes, seed_rows, coupled = initialization
    level, chord_steps = _compute_level(parameters), _compute_chord_steps(mpp, parameters)
    cuts = concavities.Cuts.from_rows(
        concavities.propose_cuts(
            inside,
            depth,
            labels,
            boxes,
            seed_rows,
            candidates,
            templates,
            level,
            chord_steps,
            parameters.split_angle,
        )
    )
    has_two_peaks = cuts.lower_peak > np.maximum(cuts.depth_on_chord, parameters.min_peak)
    is_accepted = (cuts.gain > parameters.split_gain) & has_two_peaks
    split_labels = candidates[is_accepted]
    coupled[split_labels] = True
    boxes, seed_rows, coupled = (
        np.concatenate([values, values[split_labels]]) for values in (boxes, seed_rows, coupled)
    )
    pairs = np.c_[split_labels, len(initialization.boxes) + np.arange(len(split_labels))]
    concavities.apply_cuts(depth, labels, boxes, seed_rows, pairs, cuts.chords[is_accepted])
    return Initialization(labels, boxes, seed_rows, coupled)


def _compute_chord_steps(mpp: float, parameters: NucleiParameters) -> int:
    """Return the length of the chords that measure a corner, in contour points."""
    return max(round(parameters.concavity_step_um / mpp / _POINT_SPACING_PX), 1)


def _classify_blobs(
    evidence: Evidence,
    basins: watershed.Basins,
    blob_ids: Array,
    mpp: float,
    parameters: NucleiParameters,
) -> tuple[Array, Array]:
    """Return two masks over the basins: its blob is a clump, and its blob is one giant nucleus.

    A clump has an area above `clump_area_um2` and more than one concavity. A giant nucleus is round
    and wider than the receptive field, so its depth valleys and concavities are noise.
    """
    area_um2 = np.bincount(blob_ids, basins.area, len(blob_ids)) * mpp**2
    is_candidate = (np.bincount(blob_ids, minlength=len(blob_ids)) > 1) & (
        area_um2 > parameters.clump_area_um2
    )
    first_pixels = np.full(len(blob_ids), np.iinfo(np.int32).max, np.int32)
    np.minimum.at(first_pixels, blob_ids, basins.first_pixels)
    is_clump, is_giant = np.zeros((2, len(blob_ids)), np.bool_)
    inside = evidence.inside
    level = _compute_level(parameters)
    is_large = is_candidate & (area_um2 > _GIANT_UM2)
    is_giant[is_large] = (
        concavities.compute_roundness(inside, level, first_pixels[is_large]) > _GIANT_ROUNDNESS
    ).all(1)
    concavity_counts = concavities.count_concavities(
        inside,
        level,
        first_pixels[is_candidate],
        _compute_chord_steps(mpp, parameters),
        parameters.concavity_angle,
    )
    is_clump[is_candidate] = concavity_counts > 1
    return (is_clump & ~is_giant)[blob_ids], is_giant[blob_ids]


def evolve_contours(
    inside: Array, initialization: Initialization, templates: Array, parameters: NucleiParameters
) -> tuple[Outlines, Array]:
    """Evolve the contours from `initialization`. Return the same values as `segment_evidence`."""
    weights = levelsets.Weights(
        level=_compute_level(parameters),
        adaptation=parameters.region_adaptation,
        boundary=parameters.boundary_weight,
        shape=parameters.shape_weight,
        overlap=parameters.overlap_weight,
        contact=parameters.contact_trust,
        stiffness=parameters.shape_stiffness,
        iterations=parameters.iterations,
        rounds=parameters.rounds,
    )
    boxes = initialization.boxes[initialization.seed_rows != _EXCLUDED]
    capacity = np.prod(boxes[:, 2:] - boxes[:, :2] + 2 * levelsets.COUPLED_MARGIN, 1).sum() * 2
    points = np.empty((capacity, 2))
    ends = levelsets.evolve_level_sets(
        inside, *initialization, templates, tuple(map(float, weights)), points
    )
    outlines = Outlines(points[: ends[-1]], np.r_[0, ends])
    is_polygon = outlines.lengths >= 3
    return outlines.select_polygons(is_polygon), initialization.coupled[is_polygon]
