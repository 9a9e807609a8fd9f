"""Validation of handler arguments by their annotations, with readable error messages."""

from collections.abc import Callable, Mapping
from typing import Any

import pydantic

_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False, defer_build=True)
_MAX_REPORTED_ERRORS = 3
# The labels of the page's controls, by parameter name.
_LABELS = {
    "who": "the reviewer's name",
    "label": "the class",
    "name": "the name",
    "diameter_px": "the diameter",
    "count": "the number of fields",
    "side_um": "the side",
    "points": "the number of points",
}
# A message template per prefix of pydantic's error type.
_TEMPLATES = {
    "missing": "is missing",
    "string_too_short": "must not be empty",
    "string_too_long": "must have at most {max_length} characters",
    "too_short": "must be at least {min_length}",
    "too_long": "must be at most {max_length:,}",
    "int_": "must be a whole number",
    "float_": "must be a number",
    "finite_number": "must be a number",
    "greater_than_equal": "must be at least {ge:g}",
    "greater_than": "must be greater than {gt:g}",
    "less_than_equal": "must be at most {le:g}",
}


def validate_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper of `function` that validates and converts its arguments."""
    return pydantic.validate_call(config=_CONFIG)(function)


def describe_validation_error(error: pydantic.ValidationError) -> str:
    """Return one clause for each of the first invalid arguments in `error`."""
    clauses = dict.fromkeys(map(_describe_argument, error.errors()[:_MAX_REPORTED_ERRORS]))
    return "; ".join(clauses)


def _describe_argument(details: Mapping[str, Any]) -> str:
    name = next((part for part in reversed(details["loc"]) if isinstance(part, str)), "the request")
    template = next(
        (text for prefix, text in _TEMPLATES.items() if details["type"].startswith(prefix)),
        "is invalid",
    )
    return f"{_LABELS.get(name, name)} {template.format_map(details.get('ctx', {}))}"
