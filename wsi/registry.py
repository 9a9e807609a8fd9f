"""Discovery of analyses: the subpackages of `wsi.analyses`, and plugins with an entry point."""

import logging
from collections.abc import Iterator
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from pkgutil import resolve_name

from wsi.declarations import Analysis, Table
from wsi.errors import UsageError

ENTRY_POINT_GROUP = "wsi.analyses"
_log = logging.getLogger("wsi")


@cache
def get_builtin_analyses() -> dict[str, Analysis]:
    """Return the built-in analyses by name, in display order."""
    files = Path(__file__).parent.glob("analyses/*/declaration.py")
    declarations = [
        import_module(f"wsi.analyses.{file.parent.name}.declaration").ANALYSIS for file in files
    ]
    return {analysis.name: analysis for analysis in sorted(declarations, key=_get_sort_key)}


@cache
def get_analyses() -> dict[str, Analysis]:
    """Return the built-in analyses, followed by the plugins, by name."""
    return get_builtin_analyses() | {
        analysis.name: analysis for analysis in sorted(_load_plugins(), key=_get_sort_key)
    }


def _get_sort_key(analysis: Analysis) -> tuple[int, str]:
    return analysis.order, analysis.name


def _load_plugins() -> Iterator[Analysis]:
    """Yield the analysis of each entry point. Log and skip those that fail to load."""
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            analysis = entry_point.load()
            if not isinstance(analysis, Analysis) or analysis.name in get_builtin_analyses():
                raise TypeError("expected an Analysis whose name differs from the built-in names")
        except Exception as error:
            _log.warning("the analysis %s cannot be loaded: %s", entry_point.value, error)
        else:
            yield analysis


def find_variant(name: str) -> Analysis | None:
    """Return the variant `name` of a built-in analysis, or None."""
    builders = (analysis.variants for analysis in get_builtin_analyses().values())
    return next(filter(None, (resolve_name(b)(name) for b in builders if b)), None)


def get_commands(*, include_plugins: bool = True) -> dict[str, Analysis]:
    """Return the analyses by the name of their command."""
    analyses = get_analyses() if include_plugins else get_builtin_analyses()
    return {analysis.command or name: analysis for name, analysis in analyses.items()}


def get_analysis(command: str) -> Analysis:
    """Return the analysis that `command` runs. Plugins are loaded only if it is not built in."""
    if analysis := get_commands(include_plugins=False).get(command) or get_commands().get(command):
        return analysis
    raise UsageError(f"unknown analysis {command!r}; choose from {', '.join(get_commands())}")


def get_tables() -> dict[str, Table]:
    """Return the per-slide tables of all analyses, by name."""
    return {
        name: table
        for analysis in get_analyses().values()
        for name, table in analysis.tables.items()
    }
