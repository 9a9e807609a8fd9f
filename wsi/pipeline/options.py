"""Options and parameters that are common to all analyses."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator
from pydantic.json_schema import SkipJsonSchema

from wsi import limits
from wsi.errors import UsageError
from wsi.parameters import Parameters, TypeHint
from wsi.slides.tissue.parameters import TissueParameters


def _convert_path_to_str(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _convert_to_sequence(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str | os.PathLike) else value


def _parse_mapping(value: Any) -> Any:
    """Convert command-line strings, each a JSON object or KEY=VALUE, to one mapping."""
    if isinstance(value, Mapping):
        return value
    options: dict[str, Any] = {}
    for text in _convert_to_sequence(value):
        key, equals, setting = text.partition("=")
        if text.lstrip().startswith("{"):
            options |= json.loads(text)
        elif equals:
            options[key] = {"true": True, "false": False}.get(setting.casefold(), setting)
        else:
            raise ValueError("expected KEY=VALUE or a JSON object")
    return options


_STRING_OR_ARRAY_SCHEMA = WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}})
Path = Annotated[str, BeforeValidator(_convert_path_to_str)]
OptionalPath = Annotated[Path | None, TypeHint("Location | None", "PATH")]
Paths = Annotated[
    tuple[Path, ...],
    BeforeValidator(_convert_to_sequence),
    _STRING_OR_ARRAY_SCHEMA,
    TypeHint("Location | Sequence[Location]", "FILE"),
]
Names = Annotated[
    tuple[str, ...],
    BeforeValidator(_convert_to_sequence),
    _STRING_OR_ARRAY_SCHEMA,
    TypeHint("str | Sequence[str]", "NAME"),
]


class StoreOptions(Parameters):
    storage_options: Annotated[
        dict[str, Any] | None,
        BeforeValidator(_parse_mapping),
        TypeHint("Mapping[str, Any] | None", "KEY=VALUE"),
    ] = Field(
        None,
        repr=False,
        description="fsspec's options for object stores, such as anon=true. They are never stored.",
    )


class RunOptions(StoreOptions):
    """Execution options. They do not affect the results."""

    workers: int | None = Field(
        None, ge=1, description="Number of CPU cores to use on this machine."
    )
    scheduler: Annotated[str | None, TypeHint("str | None", "ADDRESS")] = Field(
        None, description="Address of a Dask scheduler to run on."
    )
    shard: Annotated[str | None, TypeHint("str | tuple[int, int] | None", "I/N")] = Field(
        None, description="I/N: run every Nth slide, starting at I (from 0)."
    )
    dry_run: bool = Field(False, description="Only check headers and tables.")
    no_report: bool = Field(False, description="Write no HTML.")
    group: Names = Field(
        (), description="Columns of the manifest or TMA map to plot the main measures by."
    )
    overwrite: bool = Field(
        False, description="Replace results computed with other settings, and rerun user functions."
    )
    client: Annotated[Any, SkipJsonSchema(), TypeHint("Client | None")] = Field(
        None, description="A Dask client to run on."
    )
    compute: Annotated[bool, SkipJsonSchema(), TypeHint("bool")] = Field(
        True, description="If false, return a Dask object that does the work when computed."
    )

    @field_validator("shard", mode="before")
    @classmethod
    def _validate_shard(cls, value: Any) -> str | None:
        if value is None:
            return None
        text = "/".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        index, _, count = text.partition("/")
        if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
            raise ValueError(f"{text!r} is not I/N with I from 0 to N - 1")
        return text

    @property
    def shard_slice(self) -> slice:
        """The slice of the slide list that this shard processes."""
        index, count = map(int, (self.shard or "0/1").split("/"))
        return slice(index, None, count)


class SlideOptions(RunOptions):
    mpp: Annotated[float | None, TypeHint("float | None", "UM")] = Field(
        None, description="µm per pixel, for files with no plausible pixel size."
    )

    @field_validator("mpp")
    @classmethod
    def _validate_mpp(cls, mpp: float | None) -> float | None:
        from wsi.slides.slide import check_mpp

        return mpp if mpp is None else check_mpp(mpp, ValueError)


class RegionOptions(SlideOptions):
    roi: Annotated[
        Any,
        WithJsonSchema({"type": ["string", "object"], "additionalProperties": {"type": "string"}}),
        TypeHint("RegionSource | None", "PATH|result:NAME"),
    ] = Field(
        None,
        description="Regions to analyse: a file, a directory of files named after the slides, "
        "or a result in the output directory, such as result:compartments.",
    )


class AnalysisOptions(RegionOptions):
    model: Paths = Field(
        (), description="Model files from wsi train, or nuclei-permissive, to replace bundled ones."
    )
    tile: Annotated[int, TypeHint("int", "PX")] = Field(
        2048,
        ge=128,
        le=limits.TILE_SIDE_PX - 1024,
        description="Tile side length in pixels. It does not affect the results.",
    )


class TmaOptions(AnalysisOptions):
    tma_map: OptionalPath = Field(
        None, description="CSV or xlsx map of patient ids, or a directory of maps."
    )
    tma_sheet: str | None = Field(None, description="Sheet of the map's workbook.")
    tma_orientation: str | None = Field(
        None, description="Transform that aligns the map with the scan, such as rotate90."
    )
    cores: OptionalPath = Field(
        None, description="Corrected cores (GeoJSON or table), or a directory of such files."
    )


class RegionParameters(TissueParameters):
    roi_class: Names = Field(
        (), description="Region classes to analyse. Several classes are also pooled."
    )
    exclude_class: Names = Field((), description="Region classes to exclude.")
    # At their defaults these are not in the recipe, so that results without them stay valid.
    margin_um: Annotated[float | None, TypeHint("float | None", "UM")] = Field(
        None,
        ge=10,
        le=10_000,
        exclude_if=lambda value: value is None,
        description="Add the regions' centre and invasive margin, which extends this far to each "
        "side of their border with other tissue. 500 is customary.",
    )
    margin_min_width_um: float | None = Field(
        None,
        ge=0,
        le=10_000,
        exclude_if=lambda value: value is None,
        description="Narrower strips of other tissue and islands of tumour have no margin. "
        "The default is half of margin_um, and at most 100.",
    )


_DEFAULT_CONTROL_WORDS = "control ctrl marker orientation liver kidney tonsil placenta spleen"


class TmaParameters(RegionParameters):
    layout: Literal["auto", "tma", "single"] = Field(
        "auto", description="Whether a slide is a TMA or a single specimen."
    )
    controls: Names = Field(
        tuple(_DEFAULT_CONTROL_WORDS.split()),
        description="Words that mark a core of the TMA map as a control.",
    )


def parse_keywords[OptionsT: Parameters, ParametersT: Parameters](
    keywords: Mapping[str, Any], options_type: type[OptionsT], parameters_type: type[ParametersT]
) -> tuple[OptionsT, ParametersT]:
    """Parse `keywords`, including the items of its key "set", into options and parameters.

    A keyword whose value is None takes its default.
    """
    values = {name: value for name, value in keywords.items() if value is not None}
    settings = values.pop("set", {})
    for item in [settings] if isinstance(settings, str) else settings:
        name, equals, value = item.partition("=")
        if not isinstance(settings, Mapping) and not equals:
            raise UsageError(f"--set {item}: expected KEY=VALUE")
        values[name.strip().replace("-", "_")] = (
            settings[item] if isinstance(settings, Mapping) else value.strip()
        )
    option_fields = options_type.model_fields
    option_values = {name: value for name, value in values.items() if name in option_fields}
    parameter_values = {name: value for name, value in values.items() if name not in option_fields}
    options = options_type.parse(option_values)
    return options, parameters_type.parse(parameter_values, other_keys=option_fields)
