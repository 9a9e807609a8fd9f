"""Generation of docs/api.md from the signatures and docstrings of the public API."""

import inspect
import re
from annotationlib import Format

import wsi
from wsi.cli.parameter_listing import get_command_models, list_commands
from wsi.pipeline.options import RunOptions
from wsi.results.slide import SlideResults

_METHODS = {
    wsi.Slide: ("array", "tiles", "zarr"),
    wsi.TileDataset: ("table",),
    wsi.Results: ("table",),
    SlideResults: ("table", "vectors", "map"),
    wsi.Tile: ("objects",),
}


def get_public_functions():
    """Return the public functions and methods by qualified name."""
    functions = {f"wsi.{name}": getattr(wsi, name) for name in wsi.__all__}
    functions = {name: value for name, value in functions.items() if inspect.isfunction(value)}
    functions |= {"wsi.TileDataset": wsi.TileDataset, "wsi.nuclei.segment": wsi.nuclei.segment}
    functions |= {f"wsi.plot.{name}": getattr(wsi.plot, name) for name in ("overlay", "heatmap")}
    return functions | {
        f"{cls.__name__}.{name}": getattr(cls, name)
        for cls, names in _METHODS.items()
        for name in names
    }


def render_page():
    run_option_rows = "\n".join(
        f"| `{name}` | `{field.default!r}` | {field.description} |"
        for name, field in RunOptions.model_fields.items()
    )
    sections = "".join(
        _render_section(name, function) for name, function in get_public_functions().items()
    )
    return (
        "# Python API\n\nThis page is generated; `help(wsi.measure_mvd)` shows the same. "
        "Each [parameter](parameters.md) is a keyword too.\n\n"
        f"## Keywords of every run\n\n| Keyword | Default | Meaning |\n|---|---|---|\n"
        f"{run_option_rows}\n{sections}"
    )


def _render_section(name, function):
    summary, *headings_and_bodies = re.split(r"\n(\w+)\n-{3,}\n", inspect.getdoc(function))
    sections = dict(zip(headings_and_bodies[::2], headings_and_bodies[1::2], strict=True))
    omitted_names = set()
    if hasattr(function, "__signature__"):
        parameter_names = {
            key
            for command in list_commands()
            for key in get_command_models(command)[1].model_fields
        }
        declared_names = set(function.__code__.co_varnames)
        omitted_names = (parameter_names - declared_names) | RunOptions.model_fields.keys()
    rows = [
        f"| `{key}` | {_escape_cell(type_name)} | {_format_default(function, key)} "
        f"| {_escape_cell(description)} |"
        for key, type_name, description in re.findall(
            r"^(\S[^:\n]*?)(?: : (.*))?\n((?:    .*\n?)+)", sections.get("Parameters", ""), re.M
        )
        if key not in omitted_names
    ]
    header = "| Argument | Type | Default | Meaning |", "|---|---|---|---|"
    table = "\n".join([*header, *rows, ""]) if rows else ""
    type_name, _, description = sections["Returns"].strip().partition("\n")
    example = sections["Examples"].strip().replace("  # doctest: +SKIP", "")
    returns = f"Returns {type_name}. {' '.join(description.split())}".strip()
    return f"\n## {name}\n\n{summary.strip()}\n\n{table}\n{returns}\n\n```pycon\n{example}\n```\n"


def _format_default(function, key):
    """Return the defaults of the comma-separated parameters `key` of `function` as a cell."""
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    defaults = [parameters[name].default for name in key.split(", ") if name in parameters]
    cells = (
        "required" if value is inspect.Parameter.empty else f"`{value!r}`" for value in defaults
    )
    return _escape_cell(", ".join(dict.fromkeys(cells)))


def _escape_cell(text):
    return " ".join(text.split()).replace("|", "\\|")
