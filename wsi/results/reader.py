"""`open_results` and `Results`: read-only access to a study."""

# With string annotations, `inspect.signature` works despite the imports under TYPE_CHECKING.
from __future__ import annotations

import base64
import difflib
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from wsi import registry, storage
from wsi.declarations import Analysis
from wsi.errors import UsageError
from wsi.results.cohort.tables import CohortTables, build_corrections_table
from wsi.results.dependency_overlay import DependencyOverlay
from wsi.results.slide import SlideResults
from wsi.study import migration
from wsi.study.records import Record
from wsi.study.state import Study
from wsi.study.store import Store
from wsi.types import Location

if TYPE_CHECKING:
    import dask.dataframe


_MAX_NOTEBOOK_SLIDES = 12
# The schema of a table of embeddings has thousands of fields.
_SCHEMAS_PER_BATCH = 128
_log = logging.getLogger("wsi")


class Results:
    """A snapshot of a study at the time it was opened. Only finished results are accessible.

    `summary`, `regions`, `grades`, `patients` and `corrections` are the cohort's tables, as
    DataFrames. ``results[name]`` returns one slide's tables and maps.
    """

    def __init__(self, study: Study) -> None:
        self.study, self.store = study, study.store
        self.review = DependencyOverlay(study, self.analyses)
        self.records = self.review.records
        self.attempted = self.records
        """The records of the run that returned this object; all records after `open_results`."""
        self.paths: dict[str, str] = {}
        """The relative path of each cohort file that the run wrote, by default file name."""
        self._storage_options = storage.get_storage_options()

    @cached_property
    def analyses(self) -> dict[str, Analysis]:
        """The built-in analyses, and the variants and installed plugins that this study uses."""
        plugin_names = {
            r.analysis for r in self.study.records if r.declared
        } - registry.get_builtin_analyses().keys()
        variants = {n: a for n in sorted(plugin_names) if (a := registry.find_variant(n))}
        plugin_names -= variants.keys()
        plugins = registry.get_analyses() if plugin_names else {}
        for name in sorted(plugin_names - plugins.keys()):
            _log.warning(
                "the analysis %s is not installed, so patients.csv lacks its columns", name
            )
        used_plugins = {n: a for n, a in plugins.items() if n in plugin_names}
        return registry.get_builtin_analyses() | variants | used_plugins

    @cached_property
    def _reloaded_results(self) -> Results:
        return open_results(self.store.url, storage_options=self._storage_options)

    @property
    def _complete_results(self) -> Results:
        """These results including the slides of other shards, on which cohort tables depend."""
        return self._reloaded_results if self.study.is_excluded else self

    @cached_property
    def tables(self) -> Mapping[str, pd.DataFrame]:
        return CohortTables(self._complete_results.review)

    @property
    def summary(self) -> pd.DataFrame:
        return self.tables["summary"]

    @property
    def regions(self) -> pd.DataFrame:
        return self.tables["regions"]

    @property
    def grades(self) -> pd.DataFrame:
        return self.tables["grades"]

    @property
    def patients(self) -> pd.DataFrame:
        return self.tables["patients"]

    @property
    def corrections(self) -> pd.DataFrame:
        return build_corrections_table(self._complete_results.review)

    @property
    def failed(self) -> dict[str, str]:
        """The error message of each failed slide, by name."""
        return {r.slide: r.error or "" for r in self.attempted if r.status == "failed"}

    @cached_property
    def slides(self) -> dict[str, SlideResults]:
        records_by_slide: dict[str, list[Record]] = {name: [] for name in self.study.slides}
        for record in self.records:
            records_by_slide[record.slide].append(record)
        return {
            name: SlideResults(self.store, self.study.slides[name], records, self._storage_options)
            for name, records in records_by_slide.items()
        }

    def __getitem__(self, slide: str) -> SlideResults:
        """Return the results of `slide`: its name in the study, or the current stem of its file."""
        if slide in self.slides:
            return self.slides[slide]
        from wsi.slides.readers import formats

        matches = [
            s
            for s in self.slides.values()
            if formats.get_slide_stem(s.slide_record.place.source) == slide
        ]
        if len(matches) != 1:
            suggestions = difflib.get_close_matches(str(slide), self.slides, 5, 0)
            raise KeyError(f"no slide is named {slide!r}; the nearest are {', '.join(suggestions)}")
        return matches[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self.slides)

    def table(self, name: str) -> dask.dataframe.DataFrame:
        """Open a table of all slides as a lazy Dask DataFrame.

        Parameters
        ----------
        name : str
            The table name, such as "nuclei", or the name of your function.

        Returns
        -------
        dask.dataframe.DataFrame
            With a `slide` column, and one partition per slide. A column that only some slides
            have is null in the others.

        Examples
        --------
        >>> nuclei = wsi.segment_nuclei("slides", "results").table("nuclei")
        >>> means = nuclei.groupby("slide")["area_um2"].mean().compute()
        """
        import dask.dataframe

        slides = [slide for slide in self.slides.values() if f"{name}.parquet" in slide.files]
        if not slides:
            raise UsageError(f"no slide in {self.store.url} has a finished {name} table")
        with storage.use_storage_options(self._storage_options):
            schema = _unify_schemas(slides, name)
        meta = schema.empty_table().to_pandas().assign(slide="")
        # Integer and boolean columns can contain nulls, such as dab_level on an H&E slide.
        nullable = meta.select_dtypes([bool, "integer"]).convert_dtypes()
        meta = meta.astype(nullable.dtypes.to_dict())
        with dask.config.set({"dataframe.convert-string": False}):
            return dask.dataframe.from_map(_read_partition, slides, meta=meta, args=[name, meta])

    def __repr__(self) -> str:
        return (
            f"<results of {len(self.slides)} slides, {len(self.failed)} "
            f"failed, in {self.store.url}>"
        )

    def _repr_html_(self) -> str:
        """Render the thumbnails and main measures of the first slides, for notebooks."""
        measures = [name for analysis in self.analyses.values() for name in analysis.headline]
        areas = self.summary.filter(regex="tissue_mm2$").columns
        columns = dict.fromkeys(["slide", "status", "needs_review", *measures, *areas, "n_cores"])
        table = self.summary.filter(list(columns)).dropna(axis="columns", how="all")
        table = table.head(_MAX_NOTEBOOK_SLIDES)
        slides = self._complete_results.slides
        thumbnails = [_render_thumbnail(slides[name]) for name in table["slide"]]
        table.insert(0, "", thumbnails)
        style = table.style.hide(axis="index").format(
            subset=table.columns[1:], escape="html", na_rep="", precision=3, thousands=","
        )
        return str(style.set_caption(f"{len(table)} of {len(self.summary)} slides").to_html())


def _render_thumbnail(slide: SlideResults) -> str:
    """Return an HTML image element with the thumbnail of `slide`, or "" if it has none."""
    if (jpeg := slide._repr_jpeg_()) is None:
        return ""
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}">'


def _unify_schemas(slides: Sequence[SlideResults], name: str) -> pa.Schema:
    """Return every column that table `name` has in any of `slides`.

    The columns depend on the release, on the slide's layout, and on what a function returned.
    """
    schema = pa.schema([])
    for batch in batched(slides, _SCHEMAS_PER_BATCH, strict=False):
        schemas = storage.map_concurrently(lambda slide: slide.read_schema(name), batch)
        try:
            schema = pa.unify_schemas([schema, *schemas], promote_options="permissive")
        except pa.ArrowTypeError as error:
            raise UsageError(
                f"the slides' {name} tables have incompatible types ({error}); "
                f"read each with results[slide].table({name!r})"
            ) from None
    return schema


def _read_partition(
    slide: SlideResults, name: str, meta: pd.DataFrame, columns: list[str] | None = None
) -> pd.DataFrame:
    """Read table `name` of `slide` with the dtypes of `meta`. Dask passes the needed `columns`."""
    columns = columns or list(meta.columns)
    table: pd.DataFrame = slide.read_rows(name, columns).to_pandas().assign(slide=slide.name)
    return table.reindex(columns=columns).astype(meta.dtypes[columns])


def open_results(out: Location, *, storage_options: Mapping[str, Any] | None = None) -> Results:
    """Open the results of a study for reading.

    Parameters
    ----------
    out : path or URL
        The output directory of the study. It is not modified.
    storage_options : dict, optional
        fsspec's options for object stores.

    Returns
    -------
    Results

    Examples
    --------
    >>> _ = wsi.segment_nuclei("slides", "results")
    >>> wsi.open_results("results").summary["status"].tolist()
    ['done']
    """
    with storage.use_storage_options(storage_options):
        study = migration.load_study(Store(storage.resolve_location(out)))
        if not study.recipes and not study.registry:
            raise UsageError(f"{study.store.url} holds no wsi results; check the path")
        return Results(study)
