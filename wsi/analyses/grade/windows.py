"""Window feature extraction: the plan and map steps shared by grading and its training."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from wsi.analyses.grade import columns
from wsi.analyses.grade.encoder import Encoder
from wsi.declarations import Analysis, Columns
from wsi.engine.parts import Part
from wsi.grading import augmentation, features, network, windows
from wsi.imaging.boxes import Box
from wsi.io import parquet
from wsi.io.cohort import SlideInput
from wsi.models import Model
from wsi.models.cells import CELL_PX
from wsi.nuclei.detector import ALIGNMENT, HALO, Appearance, Detector
from wsi.pipeline.job import Job
from wsi.pipeline.scope import Scope, find_scope
from wsi.pipeline.work import Plan
from wsi.slides.plane import ANALYSIS_MPP
from wsi.slides.readers.source import downsample_by_averaging
from wsi.slides.slide import Slide
from wsi.slides.tiles import Tile
from wsi.slides.tissue.mask import Mask
from wsi.types import Array

# An image up to this size is a patch: its label remains valid under geometric augmentation.
_PATCH_PX = 2 * windows.WINDOW_PX
_Window = tuple[int, int, Box]


@dataclass(frozen=True)
class _SlideContext:
    scope: Scope
    appearance: Appearance
    analyzed_mask: Mask


@dataclass(frozen=True)
class _FramePixels:
    """The RGB pixels of `frame`, and those pixels and their tissue mask at 1 µm per pixel."""

    frame: Box
    rgb: Array
    downsampled: Array
    tissue: Array

    def get_slices(self, box: Box) -> tuple[slice, slice]:
        """Return the slices of `box` in `downsampled` and `tissue`."""
        return box.to_grid_cells(2).get_relative_slices(self.frame.to_grid_cells(2))


@dataclass(frozen=True)
class WindowFeatureExtractor:
    """Extractor of the `requested` engineered features, and all network and encoder features."""

    detector: Detector
    requested: set[str]
    network: Model | None = None
    encoder: Encoder | None = None
    min_tissue: float = windows.MIN_TISSUE
    variants: int = 0
    """Number of augmented copies of each window, for training."""

    @cached_property
    def detects_nuclei(self) -> bool:
        return any(
            features.get_family(name) in features.NUCLEAR_FAMILIES for name in self.requested
        )

    @cached_property
    def names(self) -> list[str]:
        return [
            *features.get_column_names(self.requested),
            *(network.get_feature_names(self.network) if self.network else ()),
            *(self.encoder.names if self.encoder else ()),
        ]

    def create_plan(self, scope: Scope) -> Plan:
        appearance = self.detector.measure_appearance(
            scope.tissue.glass, lambda: scope.sample_tissue(ANALYSIS_MPP)
        )
        analyzed_mask = scope.compute_mask()
        # A window's center may be off the tissue, by a margin that grows as `min_tissue` falls.
        mask = analyzed_mask.dilate(windows.WINDOW_PX * ANALYSIS_MPP * (0.93 - self.min_tissue))
        return Plan(scope, mask, _SlideContext(scope, appearance, analyzed_mask))

    def map_tile(self, tile: Tile) -> Part:
        selected = [
            (row, column, box)
            for row, column, box in windows.list_windows(tile.core_box, tile.plane.shape)
            if tile.context.analyzed_mask.sample_box(box, tile.mpp, 2).mean() >= self.min_tissue
        ]
        if not selected:
            return {}
        view = self._read_frame(tile, selected)
        tables = [
            self._measure_windows(
                tile,
                self._augment_frame(tile, view, variant_index) if variant_index else view,
                selected,
                variant_index,
            )
            for variant_index in range(self.variants + 1)
        ]
        return {"windows": pa.concat_tables(table for table in tables if table is not None)}

    def _read_frame(self, tile: Tile, selected: list[_Window]) -> _FramePixels:
        boxes = [box.expand(HALO if self.detects_nuclei else 0) for _, _, box in selected]
        boxes += [block.scale(2) for block in self._list_blocks(tile, selected)]
        boxes += [tile.plane.box] if self.variants and _is_patch(tile) else []
        frame = Box.from_boxes(boxes).align_to_grid(max(ALIGNMENT, 2 * CELL_PX))
        rgb, tissue = tile.read(frame), _sample_mask(tile.context.analyzed_mask, tile, frame, 2)
        return _FramePixels(frame, rgb, downsample_by_averaging(rgb, 2), tissue)

    def _list_blocks(self, tile: Tile, selected: list[_Window]) -> list[Box]:
        shape = [side // 2 for side in tile.plane.shape]
        block_groups = (
            network.iterate_blocks(box.to_grid_cells(2), shape)
            for _, _, box in selected
            if self.network
        )
        return sorted({block for blocks in block_groups for block in blocks})

    def _augment_frame(self, tile: Tile, view: _FramePixels, variant_index: int) -> _FramePixels:
        rng = np.random.default_rng([variant_index, view.downsampled[::8].sum()])
        background = tile.context.appearance.glass
        rgb, tissue = view.rgb, view.tissue
        if _is_patch(tile):
            rgb, tissue = rgb.copy(), tissue.copy()
            whole = Box.from_shape(tuple(side // 2 * 2 for side in tile.plane.shape))
            fine_tissue = tissue[view.get_slices(whole)].repeat(2, 0).repeat(2, 1)
            slices = whole.get_relative_slices(view.frame)
            rgb[slices], fine_tissue = augmentation.augment_geometry(
                rgb[slices], fine_tissue, background, rng
            )
            tissue[view.get_slices(whole)] = fine_tissue[::2, ::2]
        rgb = augmentation.augment_scan(rgb, rng)
        if self.detects_nuclei or self.encoder:
            rgb = augmentation.augment_stain(rgb, background, rng)
            return _FramePixels(view.frame, rgb, downsample_by_averaging(rgb, 2), tissue)
        # No feature reads `rgb`, so only the smaller image is restained.
        downsampled = augmentation.augment_stain(downsample_by_averaging(rgb, 2), background, rng)
        return _FramePixels(view.frame, rgb, downsampled, tissue)

    def _measure_windows(
        self, tile: Tile, view: _FramePixels, selected: list[_Window], variant: int
    ) -> pa.Table | None:
        selected = [
            window
            for window in selected
            if view.tissue[view.get_slices(window[2])].mean() >= self.min_tissue
        ]
        if not selected:
            return None
        row_indices, column_indices, boxes = zip(*selected, strict=True)
        background, nuclei = tile.context.appearance.glass, self._detect_nuclei(tile, view)
        window_inputs = [_crop_window(view, box, nuclei, background) for box in boxes]
        families = [
            np.array(
                [
                    features.compute_window_features(window, self.requested)
                    for window in window_inputs
                ]
            )
        ]
        if self.network:
            blocks, frame = self._list_blocks(tile, selected), view.frame.to_grid_cells(2)
            cells = network.CellFeatures.from_image(
                self.network, view.downsampled, view.tissue, background, frame, blocks
            )
            families.append(
                np.array([cells.compute_window_mean(box.to_grid_cells(2)) for box in boxes])
            )
        if self.encoder:
            families.append(
                self.encoder([view.rgb[box.get_relative_slices(view.frame)] for box in boxes])
            )
        y, x = (np.reshape(boxes, (-1, 2, 2)).mean(1) * tile.plane.scale).T
        values = np.hstack(families).astype(np.float32)
        return pa.table(
            {
                "variant": np.full(len(selected), variant),
                "x": x,
                "y": y,
                "row": np.array(row_indices),
                "col": np.array(column_indices),
                "tissue_fraction": np.array([window.tissue.mean() for window in window_inputs]),
                "n_nuclei": np.array([len(window.nuclei["x"]) for window in window_inputs]),
                # One list column avoids the per-column overhead of hundreds of features in every
                # tile.
                "values": pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]),
            }
        )

    def _detect_nuclei(self, tile: Tile, view: _FramePixels) -> dict[str, Array]:
        if not self.detects_nuclei:
            return {"x": np.empty(0), "y": np.empty(0)}
        detection_mask = _sample_mask(tile.context.scope.tissue.dilated_mask, tile, view.frame, 1)
        return self.detector.detect_nuclei(
            view.rgb, detection_mask, tile.context.appearance
        ).columns

    def collect_windows(self, scope: Scope, parts: Iterable[Part]) -> list[pd.DataFrame]:
        """Return one window table per region of `scope`, or one for a slide without regions."""
        if tables := [part["windows"] for part in parts if part]:
            table = pa.concat_tables(tables).sort_by([(n, "ascending") for n in ("row", "col")])
            values = table["values"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
            measured = pd.DataFrame(values, columns=self.names, copy=False)
            window_table = pd.concat([table.drop_columns("values").to_pandas(), measured], axis=1)
        else:
            window_table = (
                self.build_schema(columns.WINDOW_METADATA)
                .empty_table()
                .to_pandas()
                .assign(variant=0)
            )
        if not self.detects_nuclei:
            window_table["n_nuclei"] = np.nan
        x, y = window_table["x"].to_numpy(), window_table["y"].to_numpy()
        return [
            window_table[region.holds(x, y) & (region.status == "done")].assign(
                core=region.identity.get("core"), region=region.identity.get("region")
            )
            for region in scope.regions or [scope.extent]
        ]

    def build_schema(self, leading_columns: Columns = columns.WINDOWS) -> pa.Schema:
        measured = [
            (name, pa.float32()) for name in self.names if name not in features.QUALITY_METRICS
        ]
        return pa.schema([*parquet.build_schema(leading_columns), *measured])


class WindowJob(Job):
    """A job whose map step computes window features."""

    overlap = windows.WINDOW_PX // 2 + max(HALO + ALIGNMENT + 4, 2 * network.MAX_BLOCK)
    windows: WindowFeatureExtractor

    def __init__(self, analysis: Analysis, options: Any, parameters: Any) -> None:
        super().__init__(analysis, options, parameters)
        self.add_user_code("segmenter", options.segmenter)

    def plan(self, entry: SlideInput, slide: Slide) -> Plan:
        return self.windows.create_plan(find_scope(entry, slide, self.p))

    def map(self, tile: Tile) -> Part:
        return self.windows.map_tile(tile)


def _is_patch(tile: Tile) -> bool:
    return max(tile.plane.shape) <= _PATCH_PX and not tile.context.scope.regions


def _sample_mask(mask: Mask, tile: Tile, frame: Box, step: int) -> Array:
    """Sample `mask` at every `step`th pixel of `frame`, which may extend beyond the slide."""
    sampled, inside = np.zeros(frame.to_grid_cells(step).shape, np.bool_), frame & tile.plane.box
    sampled[inside.to_grid_cells(step).get_relative_slices(frame.to_grid_cells(step))] = (
        mask.sample_box(inside, tile.mpp, step)
    )
    return sampled


def _crop_window(
    view: _FramePixels, box: Box, nuclei: dict[str, Array], background: Array
) -> features.Window:
    tissue = view.tissue[view.get_slices(box)]
    x = (nuclei["x"] + view.frame.left - box.left) / 2
    y = (nuclei["y"] + view.frame.top - box.top) / 2
    is_inside = (x >= 0) & (y >= 0) & (x < tissue.shape[1]) & (y < tissue.shape[0])
    is_inside[is_inside] = tissue[y[is_inside].astype(np.intp), x[is_inside].astype(np.intp)]
    window_nuclei = {
        name: values[is_inside] for name, values in (nuclei | {"x": x, "y": y}).items()
    }
    return features.Window(
        view.downsampled[view.get_slices(box)].copy(), tissue.copy(), window_nuclei, background
    )
