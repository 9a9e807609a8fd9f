"""`TileDataset`: random access to the tiles of a cohort, for training with any framework."""

import logging
import multiprocessing
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, SupportsIndex

import cv2
import numpy as np
import pandas as pd

from wsi import storage
from wsi.errors import SlideError, check_worker_count
from wsi.imaging.boxes import Box
from wsi.imaging.normalization import Method, check_method
from wsi.pipeline import dataset_index, slide_inputs, tile_selection
from wsi.pipeline.dataset_index import POSITION_COLUMNS, SlideInputs, SlideTiles
from wsi.pipeline.options import RegionParameters
from wsi.results.reader import Results, open_results
from wsi.slides.plane import ANALYSIS_MPP
from wsi.slides.slide import check_mpp
from wsi.slides.tiles import check_min_tissue, check_tile_size
from wsi.study.state import Study
from wsi.types import Array, Json, Location, RegionSource

_log = logging.getLogger("wsi")


def _load_study(results: Location | Results | None) -> Study | None:
    """Return the current state of the study `results`, of which a `Results` is only a snapshot."""
    if isinstance(results, Results):
        results = results.store.url
    return None if results is None else open_results(results).study


class TileDataset:
    """A map-style dataset of the tissue tiles of a cohort, such as a PyTorch DataLoader takes.

    The constructor detects the tissue of every slide, and pixels are read on demand. The dataset
    can be pickled, and does not import PyTorch.

    Parameters
    ----------
    inputs : path, URL, Slide, DataFrame, or a list of them
        Slides, directories, globs or manifests.
    size : int
        Side of a tile's core, in pixels at `mpp`.
    overlap : int
        Pixels added on each side of the core.
    mpp : float
        Resolution of the tiles, in µm per pixel.
    min_tissue : float
        Minimum fraction of a core that is tissue within the regions.
    roi : path, shapes, GeoDataFrame, dict or str, optional
        The regions of one slide, a directory of files named after the slides, a dict by slide, or
        a name such as "result:compartments". The `roi` column of a manifest takes precedence.
    results : path, URL or Results, optional
        The study that has the result that `roi` names, and the slides' registrations and drawn
        regions. A slide whose result needs review cannot be used.
    roi_class, exclude_class : str or list of str
        Region classes to select, and to exclude.
    normalize : {"macenko", "reinhard"}, optional
        The method of H&E stain normalization. It is fitted once per slide.
    label : str, optional
        "region" or a manifest column. Each item then has a `label`, its index in `classes`.
    transform : callable, optional
        Applied to each uint8 (y, x, 3) image.
    source_mpp : float, optional
        Pixel size in µm, for files that have no plausible one.
    skip_errors : bool
        Omit slides that cannot be used and list them in `errors`, instead of raising `SlideError`.
    workers : int, optional
        Number of CPU cores for tissue detection. The default is all.
    storage_options : mapping, optional
        fsspec options for object stores. The dataset keeps them, also when it is pickled.
    **parameters
        The margin and tissue detection parameters that `map_tiles` takes.

    Returns
    -------
    TileDataset
        Each item is a dict of `image`, `slide`, `x`, `y`, `tile_x`, `tile_y`, `tissue_fraction`,
        `region` and the columns of the manifest. A missing text value is an empty string.

    Examples
    --------
    >>> dataset = wsi.TileDataset("slides", size=224, mpp=0.5, min_tissue=0.5)
    >>> dataset[0]["image"].shape, dataset[0]["slide"]
    ((224, 224, 3), 'a')
    """

    classes: list[str]
    """The values of the column `label`, sorted; numerically if all are numbers."""
    errors: dict[str, str]
    """The error message of each slide that `skip_errors` omitted, by name."""

    def __init__(
        self,
        inputs: SlideInputs,
        *,
        size: int = 224,
        overlap: int = 0,
        mpp: float = ANALYSIS_MPP,
        min_tissue: float = 0,
        roi: RegionSource | None = None,
        results: Location | Results | None = None,
        roi_class: str | Sequence[str] = (),
        exclude_class: str | Sequence[str] = (),
        normalize: Method | None = None,
        label: str | None = None,
        transform: Callable[[Array], Any] | None = None,
        source_mpp: float | None = None,
        skip_errors: bool = False,
        workers: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **parameters: Any,
    ) -> None:
        check_tile_size(size, overlap)
        check_mpp(mpp)
        check_min_tissue(min_tissue)
        check_method(normalize)
        check_worker_count(workers)
        region_parameters = RegionParameters.parse(
            {**parameters, "roi_class": roi_class, "exclude_class": exclude_class}
        )
        self.size, self.overlap, self.mpp = size, overlap, mpp
        self.label, self.transform = label, transform
        options = slide_inputs.merge_storage_options(
            inputs, None if storage_options is None else dict(storage_options)
        )
        index_slide = partial(
            dataset_index.index_slide, region_parameters, size, mpp, min_tissue, normalize
        )
        with (
            storage.use_storage_options(options),
            tile_selection.attach_regions(
                dataset_index.find_entries(inputs, source_mpp), roi, _load_study(results)
            ) as entries,
        ):
            slide_rows = dataset_index.build_slide_rows(entries, label)
            slides = dataset_index.index_slides(index_slide, entries, workers, skip_errors)
            self._store_results(slide_rows, slides)
        self._slide_starts = np.cumsum([0, *(len(slide.origins) for slide in self._slides)])
        self.classes = self._list_classes()
        self._class_indices = {name: index for index, name in enumerate(self.classes)}

    def _store_results(
        self, slide_rows: list[dict[str, str]], results: Iterable[SlideTiles | SlideError]
    ) -> None:
        self._slides: list[SlideTiles] = []
        self._slide_rows: list[dict[str, str]] = []
        self.errors = {}
        for row, result in zip(slide_rows, results, strict=True):
            if isinstance(result, SlideError):
                self.errors[row["slide"]] = str(result)
                _log.warning("%s; the slide is skipped", result)
                continue
            for warning in result.warnings:
                _log.warning("%s: %s", row["slide"], warning)
            self._slides.append(result)
            self._slide_rows.append(row)
        if not self._slides:
            raise SlideError(f"no slide can be used: {next(iter(self.errors.values()))}")

    def _list_classes(self) -> list[str]:
        if self.label is None:
            return []
        if self.label == "region":
            names = sorted({name for slide in self._slides for name in slide.regions.categories})
        else:
            names = sorted({row[self.label] for row in self._slide_rows})
        numbers = pd.to_numeric(pd.Series(names), errors="coerce")
        return names if numbers.isna().any() else [names[i] for i in numbers.argsort()]

    def __len__(self) -> int:
        return int(self._slide_starts[-1])

    def __repr__(self) -> str:
        return (
            f"<TileDataset of {len(self):,} tiles of {self.size} px at {self.mpp} µm "
            f"from {len(self._slides):,} slides>"
        )

    def __iter__(self) -> Iterator[Json]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: SupportsIndex) -> Json:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Json]:
        """Return the items of a batch. A DataLoader calls this, so remote reads are concurrent."""
        if multiprocessing.parent_process():
            # A forked worker has none of the threads of OpenCV's pool, and would wait for them.
            cv2.setNumThreads(0)
        locations = [self._locate_tile(operator.index(index)) for index in indices]
        # In this order, a slide that has to be opened is opened once per batch.
        sorted_locations = sorted(set(locations))
        is_remote = any(self._slides[slide_index].is_remote for slide_index, _ in locations)
        images = (storage.map_concurrently if is_remote else map)(
            self._read_image, sorted_locations
        )
        image_by_location = dict(zip(sorted_locations, images, strict=True))
        # A transform may modify its image, which can be a repeated one or a view of a cache.
        return [
            self._build_item(location, image_by_location[location].copy()) for location in locations
        ]

    def _locate_tile(self, index: int) -> tuple[int, int]:
        """Return the index of the slide of item `index`, and the tile's index in that slide."""
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for a dataset of {len(self)} tiles")
        index %= len(self)
        slide_index = int(self._slide_starts.searchsorted(index, "right")) - 1
        return slide_index, index - int(self._slide_starts[slide_index])

    def _read_image(self, location: tuple[int, int]) -> Array:
        slide, tile_index = self._slides[location[0]], location[1]
        core = Box.from_shape((self.size, self.size)).translate(*slide.origins[tile_index].tolist())
        return slide.plane.read(core.expand(self.overlap))

    def _build_item(self, location: tuple[int, int], image: Array) -> Json:
        slide_index, tile_index = location
        slide = self._slides[slide_index]
        positions = slide.compute_positions(slide.origins[tile_index], self.size)
        item = {
            "image": self.transform(image) if self.transform else image,
            **self._slide_rows[slide_index],
            **dict(zip(POSITION_COLUMNS, positions.tolist(), strict=True)),
            "tissue_fraction": float(slide.tissue_fractions[tile_index]),
            "region": slide.regions[tile_index],
        }
        if self.label is not None:
            item["label"] = self._class_indices[item[self.label]]
        return item

    def table(self) -> pd.DataFrame:
        """Return every item without its image, for splitting and weighted sampling.

        Returns
        -------
        pandas.DataFrame
            One row per item, in the dataset's order. Text columns are categorical.

        Examples
        --------
        >>> tiles = wsi.TileDataset("slides").table()
        >>> indices = tiles.index[tiles["tissue_fraction"] > 0.9]
        """
        slides = pd.DataFrame(self._slide_rows).astype("category")
        table = slides.loc[slides.index.repeat(np.diff(self._slide_starts))].reset_index(drop=True)
        table[list(POSITION_COLUMNS)] = np.concatenate(
            [slide.compute_positions(slide.origins, self.size) for slide in self._slides]
        )
        table["tissue_fraction"] = np.concatenate([s.tissue_fractions for s in self._slides])
        table["region"] = pd.api.types.union_categoricals([s.regions for s in self._slides])
        if self.label is not None:
            table["label"] = table[self.label].map(self._class_indices).astype(np.int64)
        return table
