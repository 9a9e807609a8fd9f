"""Jinja rendering with autoescaping, and formatting of values and column labels."""

import os
import re
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from functools import cache
from html import escape
from numbers import Number
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

import wsi
from wsi import registry
from wsi.declarations import Analysis, Column
from wsi.startup import get_cache_directory
from wsi.study.columns import get_cohort_columns

_MAX_SHORT_TEXT_LENGTH = 24


@cache
def _get_declared_columns() -> dict[str, Column]:
    """Return the declaration of every cohort table column by name."""
    tables = reversed(get_cohort_columns(registry.get_analyses().values()).values())
    return {name: column for table in tables for name, column in table.items()}


def get_headline_columns(analyses: Iterable[Analysis]) -> list[str]:
    """Return the names of the columns that summarize `analyses`."""
    return [*(name for analysis in analyses for name in analysis.headline), "tissue_mm2", "n_cores"]


def describe_column(name: str) -> str:
    """Return the declared description of the column `name`, or an empty string."""
    column = _get_declared_columns().get(name)
    return column.meaning if column else ""


def is_present(value: Any) -> bool:
    """Return whether `value` is neither None nor NaN."""
    return isinstance(value, list | dict) or not pd.isna(value)


def format_value(value: Any) -> str:
    """Format `value` for display, rounding floats. A missing value gives an empty string."""
    if not is_present(value):
        return ""
    if isinstance(value, float):
        if abs(value) >= 100:
            return f"{value:,.0f}"
        return f"{value:.3f}" if 0 < abs(value) < 1 else f"{value:.3g}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else str(value)


def render_cells(
    row: Mapping[str, Any], names: Iterable[str], outliers: Container[str] = ()
) -> Markup:
    """Return the table cells of the columns `names`. A Jinja macro is several times slower."""
    cells = []
    for name in names:
        value, attributes = row.get(name), ""
        if isinstance(value, Number) and is_present(value):
            classes = "number outlier" if name in outliers else "number"
            attributes = f' class="{classes}" data-value="{value * 1}"'  # type: ignore[operator]
        elif isinstance(value, str) and len(value) > _MAX_SHORT_TEXT_LENGTH:
            attributes = ' class="prose"'
        cells.append(f"<td{attributes}>{escape(format_value(value))}</td>")
    return Markup("".join(cells))


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_label(name: str) -> str:
    """Return the declared label of the column `name`, or else one derived from `name`."""
    if (column := _get_declared_columns().get(name)) and column.label:
        return column.label
    words = name.removeprefix("n_").replace("_per_mm2", "/mm²").replace("_mm2", ", mm²")
    words = re.sub(r"_um(2?)$", lambda unit: ", µm" + "²" * len(unit[1]), words)
    words = re.sub(r"^model_(n_)?", "model's_", words)
    words = words.replace("_", " ").capitalize()
    return re.sub(r"(?i)\b(mvd|dab)\b", lambda acronym: acronym[0].upper(), words)


class _TemplateCache(jinja2.FileSystemBytecodeCache):
    """Compiled templates, beside the kernels. Compiling them takes 0.1 s in each process."""

    def load_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        # An unreadable or corrupt entry is compiled again.
        with suppress(Exception):
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        # The cache may be read-only.
        with suppress(OSError):
            os.makedirs(self.directory, exist_ok=True)
            super().dump_bytecode(bucket)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("wsi.report"),
        bytecode_cache=_TemplateCache(str(get_cache_directory() / f"templates-{wsi.__version__}")),
        auto_reload=False,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_value": format_value,
        "format_label": format_label,
        "describe_column": describe_column,
    }
    environment.tests["present"] = is_present
    environment.globals |= {"version": wsi.__version__, "render_cells": render_cells}
    return environment


def render_template(template: str, **values: Any) -> str:
    """Render the file `template` with the variables `values`."""
    return _get_environment().get_template(template).render(values)
