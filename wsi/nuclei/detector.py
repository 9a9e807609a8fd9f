"""Detection, measurement and classification of nuclei in an image at the analysis resolution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from wsi.errors import wrap_user_exceptions
from wsi.imaging import watershed
from wsi.imaging.boxes import Box
from wsi.imaging.contours import SUBPIXELS, Outlines, trace_label_outlines
from wsi.models import Model
from wsi.nuclei import adacm, dab, measure, network
from wsi.nuclei.evidence import Evidence, StainRange, compute_stain_evidence, estimate_stain_range
from wsi.nuclei.parameters import NucleiParameters, StainParameters
from wsi.nuclei.staining import Staining, StainSample
from wsi.slides.plane import ANALYSIS_MPP
from wsi.types import Array

type Segmenter = Callable[[Array], Array]

ALIGNMENT = network.STRIDE
# The extent of the longest nucleus and its neighbors, plus the network's receptive radius.
HALO = 64 + network.RECEPTIVE_RADIUS
_UNKNOWN_STAINING = Staining("other")
_UNTRAINED_DAB_REASON = (
    "the model may miss brown nuclei; train it again, or accept it with --stain dab"
)
_NON_NUCLEAR_DAB_REASON = (
    "its DAB lies mostly outside nuclei, so their positivity means little; "
    "say where it lies with --set dab_location=nuclei or elsewhere"
)


class Nuclei(NamedTuple):
    """Outlines in pixels of the segmented image, and one array per measurement."""

    outlines: Outlines
    columns: dict[str, Array]

    def select(self, mask: Array) -> Nuclei:
        """Return the nuclei for which `mask` is true."""
        return Nuclei(
            self.outlines.select_polygons(mask),
            {name: values[mask] for name, values in self.columns.items()},
        )

    def to_table(self, transform: Callable[[Array], Array]) -> pa.Table:
        """Return an Arrow table, with (x, y) rows mapped to its coordinates by `transform`."""
        x, y = transform(np.c_[self.columns["x"], self.columns["y"]]).T
        geometry = Outlines(transform(self.outlines.points), self.outlines.offsets).to_wkb()
        float32_columns = {
            name: values.astype(np.float32) if values.dtype.kind == "f" else values
            for name, values in self.columns.items()
        }
        return pa.table({"geometry": geometry, **float32_columns, "x": x, "y": y})


@dataclass(frozen=True)
class Appearance:
    """Color statistics that are measured once per slide and applied to all its tiles."""

    glass: Array
    stain_range: StainRange | None
    """None unless `evidence` is "stain"."""
    staining: Staining = _UNKNOWN_STAINING


@dataclass(frozen=True)
class Detector:
    """A nucleus detector: AdACM with `model`, or the user's `segmenter`."""

    parameters: NucleiParameters
    model: Model
    segmenter: Segmenter | None = None

    def measure_appearance(
        self, glass: Array, read_sample: Callable[[], Array], staining: Staining = _UNKNOWN_STAINING
    ) -> Appearance:
        """Return the slide's appearance. Without `staining`, cell types and DAB are omitted."""
        if self.uses_network or self.segmenter:
            return Appearance(glass, None, staining)
        channel_range = estimate_stain_range(read_sample(), dab=staining.kind == "dab")
        return Appearance(glass, channel_range, staining)

    @property
    def settings(self) -> network.ModelSettings:
        return network.load_settings(self.model)

    @property
    def uses_network(self) -> bool:
        return self.parameters.evidence == "net" and not self.segmenter

    def get_classes(self, staining: Staining) -> list[str]:
        """Return the cell types to predict, or none if they were not trained on `staining`."""
        is_typed_stain = staining.kind in self.settings.typed_stains
        return self.settings.classes if is_typed_stain and self.uses_network else []

    def detect_nuclei(self, rgb: Array, mask: Array, appearance: Appearance) -> Nuclei:
        """Detect and measure the nuclei of `rgb` within the boolean `mask`.

        The origin of `rgb` must be a multiple of `ALIGNMENT` in the analysis plane.
        """
        if self.segmenter:
            labels = run_segmenter(self.segmenter, rgb, mask)
            return measure_labels(labels, rgb, appearance)[0]
        evidence, staining = self.compute_evidence(rgb, mask, appearance), appearance.staining
        outlines, used_prior = adacm.segment_evidence(
            evidence, self.model.arrays["prior"], ANALYSIS_MPP, self.parameters
        )
        columns = _measure_nuclei(outlines, rgb, appearance)
        if evidence.types is not None and (classes := self.get_classes(staining)):
            probabilities = network.compute_type_probabilities(
                evidence.types, mask, columns["x"], columns["y"]
            )
            columns |= {
                f"p_{name}": values for name, values in zip(classes, probabilities.T, strict=True)
            }
        is_nucleus = columns["area_um2"] >= self.parameters.min_area_um2
        if "dab_mean" in columns:
            # An outline without a value lies on pigment or ink.
            is_nucleus &= ~np.isnan(columns["dab_mean"])
        if not staining.is_dab_nuclear:
            is_nucleus &= ~dab.find_stain_artifacts(
                outlines, columns, rgb, appearance.glass, staining
            )
        return Nuclei(outlines, columns | {"used_prior": used_prior}).select(is_nucleus)

    def compute_evidence(self, rgb: Array, mask: Array, appearance: Appearance) -> Evidence:
        """Compute the evidence within `mask`, excluding the network's margin at the border."""
        inner_mask = np.zeros_like(mask)
        inner_slices = Box.from_shape(mask.shape).expand(-network.RECEPTIVE_RADIUS).slices
        inner_mask[inner_slices] = mask[inner_slices]
        if appearance.stain_range:
            return compute_stain_evidence(rgb, inner_mask, appearance.stain_range)
        staining = appearance.staining
        if staining.kind == "dab" and staining.is_dab_nuclear and self.settings.restains_dab:
            rgb = dab.restain_as_he(rgb, appearance.glass, staining)
        return network.compute_network_evidence(rgb, inner_mask, self.model)


def _measure_nuclei(outlines: Outlines, rgb: Array, appearance: Appearance) -> dict[str, Array]:
    """Return the shape and intensity columns of `outlines`."""
    columns = measure.measure_shapes(outlines, ANALYSIS_MPP)
    columns |= measure.measure_pixels(outlines, rgb, appearance.glass, appearance.staining)
    # Round like the outlines, so that all tiles agree on which one contains the centroid.
    return columns | {axis: np.rint(columns[axis] * SUBPIXELS) / SUBPIXELS for axis in "xy"}


def run_segmenter(segmenter: Segmenter, rgb: Array, mask: Array) -> Array:
    """Call `segmenter` on a copy of `rgb`, and return its labels within `mask`, numbered from 1."""
    with wrap_user_exceptions():
        labels = np.asarray(segmenter(rgb.copy()))
        if labels.shape != mask.shape or labels.dtype.kind not in "iu":
            raise TypeError(
                f"a segmenter must return integer labels of shape {mask.shape}, "
                f"not {labels.dtype} {labels.shape}"
            )
    inside = (labels > 0) & mask
    sequential_labels = np.zeros(labels.shape, np.int32)
    sequential_labels[inside] = np.unique(labels[inside], return_inverse=True)[1] + 1
    return sequential_labels


def measure_labels(labels: Array, rgb: Array, appearance: Appearance) -> tuple[Nuclei, Array]:
    """Return the nuclei of the int32 `labels`, and the mask of the labels that have an outline."""
    boxes = watershed.compute_label_boxes(labels, int(labels.max(initial=0)))
    outlines = trace_label_outlines(labels, boxes)
    has_outline = outlines.lengths >= 3
    outlines = outlines.select_polygons(has_outline)
    columns = _measure_nuclei(outlines, rgb, appearance)
    columns["used_prior"] = np.zeros(len(outlines.lengths), np.bool_)
    return Nuclei(outlines, columns), has_outline


def analyze_appearance(
    detector: Detector, sample: StainSample, parameters: StainParameters
) -> Appearance:
    """Identify the stain of `sample`, and return the slide's appearance.

    Raises `SlideError` if `detector` does not support the stain.
    """
    supported_stains = detector.settings.stains if detector.uses_network else ("he", "dab")
    # A user's segmenter may support any stain.
    reject_other = not (detector.segmenter or "other" in supported_stains)
    staining = sample.identify_staining(parameters.stain, reject_other)
    if staining.kind == "dab" and parameters.stain == "auto" and "dab" not in supported_stains:
        staining = staining._replace(review_reason=_UNTRAINED_DAB_REASON)
    if staining.kind == "dab" and parameters.dab_location != "auto":
        staining = staining._replace(is_dab_nuclear=parameters.dab_location == "nuclei")
    elif staining.kind == "dab" and detector.uses_network and "dab" in supported_stains:
        fraction = dab.compute_nuclear_fraction(sample.rgb, sample.glass, staining, detector.model)
        if fraction < detector.settings.min_nuclear_fraction:
            staining = staining._replace(
                is_dab_nuclear=False, review_reason=_NON_NUCLEAR_DAB_REASON
            )
    return detector.measure_appearance(sample.glass, lambda: sample.rgb, staining)


def add_classifications(
    table: pa.Table, classes: Sequence[str], parameters: StainParameters
) -> pa.Table:
    """Append `cell_type` if there are `classes`, and the DAB classes if `table` has `dab_mean`."""
    if classes:
        class_indices = np.argmax([table[f"p_{name}"].to_numpy() for name in classes], 0)
        table = table.append_column("cell_type", pa.array(classes).take(class_indices))
    if "dab_mean" in table.column_names:
        levels = np.digitize(np.nan_to_num(table["dab_mean"].to_numpy()), parameters.dab_thresholds)
        table = table.append_column("dab_level", pa.array(levels))
        table = table.append_column("dab_positive", pa.array(levels > 0))
    return table
