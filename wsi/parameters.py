"""Parameter models: their base class, validation errors and use as function keywords."""

import difflib
import inspect
import re
import textwrap
from annotationlib import Format
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from wsi.errors import UsageError


@dataclass(frozen=True)
class TypeHint:
    """Field metadata: the types that callers may pass, if they differ from the validated type."""

    python: str
    """The annotation of the field's keyword, as source code."""
    metavar: str | None = None
    """The placeholder of the value in ``--help``. If None, the field has no CLI option."""


class Parameters(BaseModel):
    """An immutable model whose fields define CLI options, job file keys, schemas and docs."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], other_keys: Iterable[str] = ()) -> Self:
        """Validate `values`, and raise `UsageError` if any is invalid.

        `other_keys` are additional candidates for the suggestion that follows an unknown key.
        """
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise UsageError(
                "; ".join(cls._format_error(details, other_keys) for details in error.errors())
            ) from None

    @classmethod
    def from_recipe(cls, recipe: Mapping[str, Any]) -> Self:
        """Return the parameters that the stored `recipe` has, and ignore its other keys."""
        return cls.parse({name: recipe[name] for name in cls.model_fields if name in recipe})

    @classmethod
    def _format_error(cls, details: Mapping[str, Any], other_keys: Iterable[str]) -> str:
        key = str(details["loc"][0]) if details["loc"] else "parameters"
        if details["type"] != "extra_forbidden":
            return f"{key}: {details['msg'].removeprefix('Value error, ')}"
        suggestions = difflib.get_close_matches(key, [*cls.model_fields, *other_keys], 1)
        return f"unknown key {key!r}" + (
            f" (did you mean {suggestions[0]!r}?)" if suggestions else ""
        )


_DOCSTRING_WIDTH = 92


class _UnquotedAnnotation(str):
    """An annotation as source code, which a printed signature shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def get_type_hint(field: FieldInfo) -> TypeHint | None:
    """Return the `TypeHint` in the metadata of `field`, or None."""
    return next((item for item in field.metadata if isinstance(item, TypeHint)), None)


def format_annotation(field: FieldInfo) -> str:
    """Return the type that a caller may pass for `field`, as source code."""
    if type_hint := get_type_hint(field):
        return type_hint.python
    text = inspect.formatannotation(field.annotation).replace("typing.", "")
    text = re.sub(r"Annotated\[(\w+), [^]]*\]", r"\1", text)
    return re.sub(r"tuple\[(\w+), \.\.\.\]", r"Sequence[\1]", text)


def collect_fields(
    *models: type[Parameters], exclude: Collection[str] = ()
) -> dict[str, FieldInfo]:
    """Return the fields of all `models` by name, except those in `exclude`."""
    fields = {name: field for model in models for name, field in model.model_fields.items()}
    return {name: field for name, field in fields.items() if name not in exclude}


def expand_keywords[F: Callable[..., Any]](fields: Mapping[str, FieldInfo]) -> Callable[[F], F]:
    """Return a decorator that replaces ``**options`` by `fields` in a signature and docstring.

    The function still receives only the keywords that its caller passes. `wsi/signatures.pyi` is
    generated from the decorated functions, for editors and type checkers.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function, annotation_format=Format.STRING)
        declared_parameters = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        added_fields = {
            name: field for name, field in fields.items() if name not in signature.parameters
        }
        added_parameters = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=field.default,
                annotation=format_annotation(field),
            )
            for name, field in added_fields.items()
        ]
        function.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                parameter.replace(annotation=_UnquotedAnnotation(parameter.annotation))
                for parameter in declared_parameters + added_parameters
            ],
            return_annotation=_UnquotedAnnotation(signature.return_annotation),
        )
        entries = "".join(
            _format_docstring_entry(name, field) for name, field in added_fields.items()
        )
        function.__doc__ = (inspect.getdoc(function) or "").replace(
            "\n\nReturns\n", f"{entries}\n\nReturns\n", 1
        )
        return function

    return decorate


def _format_docstring_entry(name: str, field: FieldInfo) -> str:
    description = textwrap.fill(field.description or "", _DOCSTRING_WIDTH)
    return f"\n{name} : {format_annotation(field)}\n{textwrap.indent(description, '    ')}"
