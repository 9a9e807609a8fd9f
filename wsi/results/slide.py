"""The finished results of one slide."""

# With string annotations, `inspect.signature` works despite the imports under TYPE_CHECKING.
from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from wsi import storage
from wsi.errors import UsageError
from wsi.results import THUMBNAIL_FILE_NAME, corrected_tables
from wsi.study.records import Record, SlideRecord
from wsi.study.store import Store
from wsi.types import Array, Json

if TYPE_CHECKING:
    import pyarrow
    import xarray

    from wsi.io.spatial_table import SpatialTable
    from wsi.slides.slide import Slide


@dataclass(frozen=True, repr=False)
class SlideResults:
    """The finished results of one slide, as returned by ``results[name]``."""

    store: Store
    slide_record: SlideRecord
    records: Sequence[Record]
    storage_options: Json = field(compare=False)

    @property
    def name(self) -> str:
        return self.slide_record.name

    @cached_property
    def files(self) -> dict[str, str]:
        """The actual path of each result file in the slide's directory, by default file name."""
        return {name: file.path for record in self.records for name, file in record.files.items()}

    def get_url(self, file: str) -> str:
        """Return the URL of the result file with the default name `file`."""
        if file not in self.files:
            raise UsageError(
                f"{self.name} has no finished {file}; it has "
                f"{', '.join(sorted(self.files)) or 'no files'}"
            )
        return self.store.get_file_url(self.name, self.files[file])

    def list_urls(self, suffix: str) -> dict[str, str]:
        """Return the URLs of the result files that end in `suffix`, by name without it."""
        names = sorted(name for name in self.files if name.endswith(suffix))
        return {name.removesuffix(suffix): self.get_url(name) for name in names}

    @cached_property
    def slide(self) -> Slide:
        """The slide image, opened with the pixel size that the analysis used."""
        from wsi.slides.slide import open_slide

        mpp_overrides = (
            r.measures for r in self.records if r.measures.get("mpp_source", "file") != "file"
        )
        with storage.use_storage_options(self.storage_options):
            return open_slide(
                self.find_source_url(),
                scene=self.slide_record.scene,
                source_mpp=next((measures["mpp"] for measures in mpp_overrides), None),
            )

    def find_source_url(self) -> str:
        """Return the recorded URL of the slide file, or its new URL if it moved with the study."""
        location = self.slide_record.place
        if location.relative:
            moved_url = storage.resolve_location(f"{self.store.url}/{location.relative}")
            if not storage.path_exists(location.source) and storage.path_exists(moved_url):
                return moved_url
        return location.source

    def get_record(self, file: str) -> Record:
        """Return the record of the analysis that wrote `file`."""
        self.get_url(file)  # Raises UsageError for an unknown file.
        return next(record for record in self.records if file in record.files)

    def open_spatial_table(self, name: str) -> SpatialTable:
        """Open table `name` for bounding-box queries."""
        from wsi.io import spatial_table

        file = f"{name}.parquet"
        return spatial_table.open_table(self.get_url(file), self.get_record(file).finished)

    def read_schema(self, name: str) -> pyarrow.Schema:
        """Return the schema of table `name`, including the columns that corrections can set."""
        from wsi.io import parquet

        stored_schema = parquet.read_schema(self.get_url(f"{name}.parquet"))
        return corrected_tables.extend_schema(stored_schema, name)

    def stream_table(
        self, name: str, columns: Sequence[str] | None = None, groups: range | None = None
    ) -> Iterator[pyarrow.Table]:
        """Yield the row `groups` of table `name` (by default all), with corrections applied."""
        from wsi.io import parquet

        url = self.get_url(f"{name}.parquet")
        if not corrected_tables.has_cohort_rows(name):
            return parquet.stream_row_groups(url, columns, groups)
        record, schema = self.get_record(f"{name}.parquet"), self.read_schema(name)
        stored_tables = parquet.stream_row_groups(url, None, groups)
        tables = (
            corrected_tables.apply_corrections(table, schema, record) for table in stored_tables
        )
        return (table.select(columns or schema.names) for table in tables)

    def read_rows(self, name: str, columns: Sequence[str] | None = None) -> pyarrow.Table:
        """Read those `columns` that table `name` has, with corrections applied."""
        from wsi.io import parquet

        file = f"{name}.parquet"
        with storage.use_storage_options(self.storage_options):
            if not corrected_tables.has_cohort_rows(name):
                return parquet.read_rows(self.get_url(file), columns or None)
            stored_rows = parquet.read_rows(self.get_url(file))
        schema = corrected_tables.extend_schema(stored_rows.schema, name)
        rows = corrected_tables.apply_corrections(stored_rows, schema, self.get_record(file))
        return rows.select([column for column in columns or schema.names if column in schema.names])

    def table(self, name: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Read a table into memory.

        Parameters
        ----------
        name : str
            The table name, such as "nuclei", or the name of your function.
        columns : list of str, optional
            The columns to read. By default, all.

        Returns
        -------
        pandas.DataFrame
            With `geometry` as shapely objects, in full-resolution pixels.

        Examples
        --------
        >>> nuclei = wsi.segment_nuclei("slides", "results")["a"].table("nuclei")
        """
        import shapely

        rows = self.read_rows(name, columns)
        table: pd.DataFrame = (rows.select(columns) if columns else rows).to_pandas()
        if "geometry" in table:
            table["geometry"] = shapely.from_wkb(table["geometry"])
        return table

    def vectors(self, name: str) -> Array:
        """Read the vectors that a function returned as one array.

        Parameters
        ----------
        name : str
            The function's name.

        Returns
        -------
        numpy.ndarray
            One row per tile, in the order of ``table(name)``, which has their x and y.

        Examples
        --------
        >>> results = wsi.map_tiles(lambda t: t.rgb.mean((0, 1)), "slides", "results", name="mean")
        >>> results["a"].vectors("mean").shape[1]
        3
        """
        from wsi.io import parquet

        url = self.get_url(f"{name}.parquet")
        with storage.use_storage_options(self.storage_options):
            if not (columns := parquet.list_vector_columns(parquet.read_schema(url))):
                raise UsageError(f"the table {name} of {self.name} has no vector columns")
            return parquet.read_matrix(url, columns)

    def map(self, name: str) -> xarray.Dataset:
        """Open a map as a lazy xarray Dataset.

        Parameters
        ----------
        name : str
            The map name, such as "mvd", or the name of your function.

        Returns
        -------
        xarray.Dataset
            With `y` and `x` in µm.

        Examples
        --------
        >>> results = wsi.map_tiles(lambda t: t.tissue, "slides", "results", name="mask")
        >>> mask = results["a"].map("mask")["mask"]
        """
        import xarray

        with storage.use_storage_options(self.storage_options):
            store = storage.open_zarr_store(self.get_url(f"{name}.zarr"))
        return xarray.open_zarr(store, consolidated=True)

    def __repr__(self) -> str:
        return f"<results of {self.name}: {', '.join(sorted(self.files))}>"

    def _repr_jpeg_(self) -> bytes | None:
        if THUMBNAIL_FILE_NAME not in self.files:
            return None
        with storage.use_storage_options(self.storage_options):
            return storage.read_file(self.get_url(THUMBNAIL_FILE_NAME))
