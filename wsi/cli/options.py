"""Typer options, built from the fields of parameter models."""

from collections.abc import Collection
from typing import Annotated, Any, get_args

from pydantic.fields import FieldInfo
from typer import Option

from wsi.parameters import Parameters, collect_fields, get_type_hint
from wsi.pipeline.options import AnalysisOptions, RunOptions, TmaOptions

SET_FLAG = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Any parameter; repeatable. See wsi parameters.",
        rich_help_panel="Method",
    ),
]
COMMON_FLAGS = ("roi_class", "exclude_class", "margin_um", "layout")
"""The parameters that have a dedicated option in every command that accepts them."""

# By default Typer shows <bool> after a boolean flag, as if it took a value.
_METAVARS: dict[type, str] = {int: "N", float: "NUMBER", str: "TEXT", bool: ""}
_PANELS = {
    "Input": {"mpp", "roi", "roi_class", "exclude_class", "margin_um"},
    "TMA": TmaOptions.model_fields.keys() - AnalysisOptions.model_fields.keys() | {"layout"},
    "Run": {*RunOptions.model_fields, "tile"},
}


def build_flags(*models: type[Parameters], only: Collection[str] | None = None) -> dict[str, Any]:
    """Return a Typer annotation for each CLI field of `models`, or for those named in `only`.

    Each option defaults to None, so that the API applies the actual default.
    """
    return {
        name: _build_flag(name, field)
        for name, field in collect_fields(*models).items()
        if (only is None or name in only)
        and not ((type_hint := get_type_hint(field)) and not type_hint.metavar)
    }


def _build_flag(name: str, field: FieldInfo) -> Any:
    type_hint = get_type_hint(field)
    type_arguments = field.annotation, *get_args(field.annotation)
    value_type = next(
        (argument for argument in (bool, int, float) if argument in type_arguments), str
    )
    is_repeatable = bool(
        type_hint and ("Sequence" in type_hint.python or "Mapping" in type_hint.python)
    )
    choices = "|".join(argument for argument in type_arguments if isinstance(argument, str))
    flag = "storage-option" if name == "storage_options" else name.strip("_").replace("_", "-")
    option = Option(
        f"--{flag}",
        help=f"{field.description}{' Repeatable.' if is_repeatable else ''}",
        metavar=type_hint.metavar if type_hint else choices or _METAVARS[value_type],
        rich_help_panel=next(
            (panel for panel, option_names in _PANELS.items() if name in option_names), "Method"
        ),
        show_default=False,
    )
    return Annotated[(list[str] if is_repeatable else value_type) | None, option]
