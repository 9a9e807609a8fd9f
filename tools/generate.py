"""JSON Schemas and reference pages, generated from the code by ``make generate``."""

import json
from pathlib import Path
from typing import get_args

import msgspec
from pydantic import BaseModel

from tools import api_reference, signatures
from wsi import registry
from wsi.analyses.distances import declaration as distances
from wsi.cli.job_file import JobHeader
from wsi.cli.parameter_listing import describe_parameters, get_command_models, list_commands
from wsi.declarations import Columns
from wsi.models import Card
from wsi.results.exports.formats import Format
from wsi.study.columns import CORRECTION_COLUMNS, get_cohort_columns
from wsi.study.corrections.log import CorrectionBatch
from wsi.study.records import Document, Record, SlideRecord
from wsi.types import Json, OmeVersion

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
_JSON_TYPES = {
    "double": "number",
    "float": "number",
    "int64": "integer",
    "string": "string",
    "bool": "boolean",
    "binary": "string",
}


_COHORT_TABLES = get_cohort_columns(registry.get_analyses().values()) | {
    "corrections": CORRECTION_COLUMNS
}
_SLIDE_TABLES = {
    name: table.columns
    for name, table in (
        registry.get_tables() | distances.build_variant("distances_LABEL").tables
    ).items()
}


def _build_document_schema(document_type: type[Document]) -> Json:
    definitions: Json = {}

    def build_model_schema(model: type[BaseModel]) -> Json:
        schema = model.model_json_schema()
        definitions.update(schema.pop("$defs", {}))
        return schema

    definitions |= msgspec.json.schema(document_type, schema_hook=build_model_schema)["$defs"]
    root: Json = definitions.pop(document_type.__name__)
    return root | {"$defs": definitions}


def _build_job_schema() -> Json:
    header, variants = JobHeader.model_json_schema()["properties"], []

    def build_variant(command: str, required_keys: list[str], properties: Json) -> Json:
        name, _, stage = command.partition(" ")
        constants = {"command": {"const": name}} | ({"stage": {"const": stage}} if stage else {})
        header_properties = {key: header[key] for key in ("out", *required_keys)}
        return {
            "title": command,
            "properties": constants
            | header_properties
            | {"storage_options": {"type": "object"}}
            | properties,
            "required": [*constants, *header_properties],
            "additionalProperties": False,
        }

    for command in list_commands():
        options, parameters = get_command_models(command)
        settings = {**parameters.model_json_schema(), "title": "Parameters"}
        properties = (
            options.model_json_schema()["properties"] | settings["properties"] | {"set": settings}
        )
        input_keys = [] if command == "distances" else ["labels" if " " in command else "inputs"]
        variants.append(build_variant(command, input_keys, properties))
    version = {"ome_version": {"enum": get_args(OmeVersion)}}
    workers = {"workers": {"type": "integer"}}
    variants += [
        build_variant(
            "export",
            [],
            {"format": {"enum": get_args(Format)}, "gzip": {"type": "boolean"}} | version,
        ),
        build_variant(
            "convert",
            ["slide"],
            {
                "mpp": {"type": "number"},
                "scene": {"type": "string"},
                "overwrite": {"type": "boolean"},
            }
            | version
            | workers,
        ),
        build_variant("status", [], {}),
        build_variant("forget", ["slides"], {}),
        build_variant(
            "review", [], {name: {"type": "string"} for name in ("table", "reviewer")} | workers
        ),
        build_variant("demo", [], workers),
    ]
    return {"title": "wsi job file", "type": "object", "oneOf": variants}


def _build_table_schema(name: str, columns: Columns) -> Json:
    properties = {
        key: {"type": [_JSON_TYPES[column.type], "null"], "description": column.meaning}
        for key, column in columns.items()
    }
    return {"title": f"A row of {name}", "type": "object", "properties": properties}


def _render_parameters_page() -> str:
    first_command_by_row: dict[tuple[str, str, str], str] = {}
    lines = [
        "# Parameters",
        "",
        "Set any with `--set KEY=VALUE`, as a keyword in Python, or as a key of a job file.",
        "This page is generated.",
    ]
    for command in list_commands():
        rows = list(describe_parameters(command))
        sharing_commands = list(
            dict.fromkeys(first_command_by_row[row] for row in rows if row in first_command_by_row)
        )
        new_rows = [row for row in rows if row not in first_command_by_row]
        first_command_by_row |= dict.fromkeys(new_rows, command)
        lines += ["", f"## {command}"]
        if not rows:
            lines += ["", "It has no parameters."]
        if sharing_commands:
            lines += [
                "",
                f"It also has some of those of {' and '.join(sharing_commands)}; "
                f"`wsi parameters {command}` lists all.",
            ]
        if new_rows:
            lines += ["", "| Name | Default | Meaning |", "|---|---|---|"]
            lines += [f"| `{key}` | `{default}` | {text} |" for key, default, text in new_rows]
    return "\n".join(lines) + "\n"


def _render_columns_page() -> str:
    lines = [
        "# Columns",
        "",
        "A value that was not measured is empty, never 0. The cohort's tables omit the columns of "
        "analyses that were not run. This page is generated.",
    ]
    for suffix, group in ((".csv", _COHORT_TABLES), (".parquet", _SLIDE_TABLES)):
        for name, columns in group.items():
            lines += [
                "",
                f"## {name}{suffix}",
                "",
                "| Column | Meaning |",
                "|---|---|",
                *(f"| `{key}` | {column.meaning} |" for key, column in columns.items()),
            ]
    return "\n".join(lines) + "\n"


def render_files() -> dict[str, str]:
    """Return the text of every generated file, by path relative to the repository."""
    schemas = {
        "job": _build_job_schema(),
        "model-card": Card.model_json_schema(),
        "slide": _build_document_schema(SlideRecord),
        "act": _build_document_schema(CorrectionBatch),
        "record": _build_document_schema(Record),
        **{
            name: _build_table_schema(name, table)
            for name, table in (_COHORT_TABLES | _SLIDE_TABLES).items()
        },
    }
    files = {
        f"schemas/{name}.schema.json": json.dumps(_DIALECT | schema, indent=1, ensure_ascii=False)
        + "\n"
        for name, schema in schemas.items()
    }
    return files | {
        "docs/parameters.md": _render_parameters_page(),
        "docs/columns.md": _render_columns_page(),
        "docs/api.md": api_reference.render_page(),
        "wsi/signatures.pyi": signatures.render_stub(),
    }


if __name__ == "__main__":
    for path, text in render_files().items():
        Path(path).write_text(text, encoding="utf-8")
