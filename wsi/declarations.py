"""The classes that declare an analysis's parameters and outputs to the rest of the package."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from wsi.parameters import Parameters

type Row = dict[str, Any]
type Pool = Callable[[Sequence[Row], str], Any]
"""Aggregates the named column over the rows of one patient's slides, regions or cores."""
REGION_EDIT_KINDS = ("region",)
"""The correction kinds that change the analyzed area. Only these apply to `map_tiles`."""


def _get_non_null_values(rows: Sequence[Row], name: str) -> list[Any]:
    return [value for row in rows if (value := row.get(name)) is not None]


def total(rows: Sequence[Row], name: str) -> Any:
    """Return the sum of column `name` over `rows`, or None if it has no values."""
    return sum(values) if (values := _get_non_null_values(rows, name)) else None


def highest(rows: Sequence[Row], name: str) -> Any:
    """Return the maximum of column `name` over `rows`, or None if it has no values."""
    return max(_get_non_null_values(rows, name), default=None)


def ratio_over(denominator: str) -> Pool:
    """Return a function that computes a column's mean, weighted by the column `denominator`.

    For a density or a fraction of `denominator`, this mean equals the ratio of the sums.
    """

    def compute_weighted_mean(rows: Sequence[Row], name: str) -> float | None:
        products, weights = [], []
        for row in rows:
            if (value := row.get(name)) is not None and (weight := row.get(denominator)):
                products.append(value * weight)
                weights.append(weight)
        return float(sum(products) / sum(weights)) if weights else None

    return compute_weighted_mean


class Column(NamedTuple):
    """The type and description of a result column."""

    type: Literal["double", "float", "int64", "string", "bool", "binary"]
    meaning: str
    pool: Pool | None = None
    """The aggregation function for patients.csv. If None, the column is omitted there."""
    label: str | None = None
    """The heading in reports. By default it is derived from the column name."""


type Columns = Mapping[str, Column]


class Objects(NamedTuple):
    """Viewer settings for displaying the rows of a table and validating their count."""

    classed_by: tuple[str, ...] = ()
    """The first of these columns that has values determines the color of each object."""
    colours: Mapping[str, tuple[int, int, int]] = {}
    reach_um: float = 250
    """The maximum distance from an object's center to its outline."""
    frame_um: float | None = None
    """The side length of a counting frame. If None, counts cannot be validated."""
    density: tuple[str, str] | None = None
    """The density map and its layer, for validation. The layer is NaN outside the analyzed area."""
    counted: str | None = None
    """``module:function`` that selects the rows that the model counted (default: all)."""
    counting_rule: str = ""
    """The instruction that tells a reviewer which objects to mark."""


class TileVectors(NamedTuple):
    """The keys under which a table with one vector per tile describes its tiles, for exports."""

    size: str
    """The parameter for the side of a tile, in pixels."""
    mpp: str
    """The parameter for the resolution of a tile, in µm per pixel."""
    encoder: str
    """The key of the encoder's name in the table's provenance."""


class Classes(NamedTuple):
    """The class of each row of a table, for analyses that take its shapes as an input."""

    columns: tuple[str, ...]
    """The first of these columns that has a value determines the class."""
    names: Mapping[Any, str | None] = {}
    """The class of each value that is not itself a class name. None omits the row."""


class Table(NamedTuple):
    """A Parquet file in each slide's directory."""

    columns: Columns
    geojson: str | None = None
    """``module:function`` that converts rows and the table's provenance to GeoJSON features."""
    objects: Objects | None = None
    """Viewer settings for a table with thousands of rows. Other tables are drawn from GeoJSON."""
    repeats_rows: bool = False
    """Whether the rows duplicate the cohort table, whose corrections then apply on reading."""
    vectors: TileVectors | None = None
    """Set if the columns include `tile_x`, `tile_y` and the vector `value_0`, `value_1`, ..."""
    classes: Classes | None = None
    """The default is the column `class_name`."""


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """An analysis, declared once for the CLI, job files, schemas, docs, tables and report.

    Code is referenced as ``module:name``, so importing a declaration loads no numerical library.
    """

    name: str
    command: str | None = None
    """The name of the command in the CLI and in job files, if it differs from `name`."""
    summary: str
    """One sentence, for ``wsi --help``."""
    job: str
    """The subclass of `wsi.analyses.Job`: plan, map, reduce, page and methods text."""
    parameters: type[Parameters]
    """The model of the settings that affect the results."""
    options: type[Parameters]
    """The model of the other arguments: input files and execution settings."""
    flags: tuple[str, ...] = ()
    """The parameters that have a dedicated CLI option in addition to ``--set``."""
    revision: int = 1
    """Increment it when the same parameters give different results, to invalidate stored ones."""
    measures: Columns = field(default_factory=dict)
    """The columns that are measured for each slide, region or core."""
    slide_measures: Columns = field(default_factory=dict)
    """The columns that are measured for whole slides only."""
    alike: tuple[str, ...] = ()
    """The `slide_measures` that should be uniform in a cohort. Outlier slides get a warning."""
    cohort_table: tuple[str, Columns] | None = None
    """The name and columns of a table that replaces regions.csv for regions and cores."""
    counted_status: str = "done"
    """The status of the rows that are pooled."""
    patient_measures: Columns = field(default_factory=dict)
    """The columns of patients.csv that `pool` computes from several input columns."""
    pool: str | None = None
    """A function of a patient's counted rows, the configuration and the rows that need review."""
    scoring: str | None = None
    """The module that applies a reviewer's score, such as `wsi.analyses.grade.scoring`."""
    edits: tuple[str, ...] = (*REGION_EDIT_KINDS, "core")
    """The kinds of `wsi.io.edits` that require a slide to be measured again."""
    acceptance_expires: bool = False
    """Whether a reviewer's accept applies only to a result that was finished before it."""
    tables: Mapping[str, Table] = field(default_factory=dict)
    maps: tuple[str, ...] = ()
    headline: tuple[str, ...] = ()
    """The main columns, which reports and the terminal show first."""
    row_columns: tuple[str, ...] = ()
    """The columns that reports show for regions and cores, if they differ from `headline`."""
    charted: tuple[str, ...] = ()
    """The columns whose distribution is plotted in the cohort report."""
    ranking: tuple[str, str] | None = None
    """A slide measure and a heading. The cohort report lists the slides with the highest values."""
    variants: str | None = None
    """``module:function`` that returns the `Analysis` with a given name, or None.

    It lets one command store several results of a slide, each under its own name.
    """
    order: int = 100
    """The sort key of the analysis in lists and tables."""

    @property
    def pooled_columns(self) -> Columns:
        per_column = {name: column for name, column in self.measures.items() if column.pool}
        return {**per_column, **self.patient_measures}

    def aggregate_patient_rows(
        self, rows: Sequence[Row], recipe: Row, rows_to_review: Sequence[Row] = ()
    ) -> Row:
        """Aggregate one patient's `rows` into the values of `pooled_columns`."""
        per_column = {
            name: column.pool(rows, name) for name, column in self.measures.items() if column.pool
        }
        return per_column | (
            resolve_name(self.pool)(rows, recipe, rows_to_review) if self.pool else {}
        )
