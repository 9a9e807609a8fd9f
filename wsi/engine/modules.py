"""Distinguish the user's modules from installed ones, and keep them current on workers."""

import ast
import importlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType

from wsi import storage
from wsi.engine import source
from wsi.errors import RunStopped

WSI_DIRECTORY = f"{Path(__file__).parent.parent}{os.sep}"
_INSTALLED_PREFIXES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    # Layered environments add the libraries of another one through PYTHONPATH or a .pth file.
    *(path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")),
    WSI_DIRECTORY,
    "<frozen ",
)


def is_installed(path: str | None) -> bool:
    """Return whether `path` belongs to Python, a library or wsi. A built-in module's is None."""
    return not path or path.startswith(_INSTALLED_PREFIXES)


def is_user_code(code: CodeType) -> bool:
    """Return whether `code` is from a script, a notebook or a module that is not installed."""
    return not is_installed(code.co_filename)


def _find_user_source(module_name: str) -> Path | None:
    """Return the source file of `module_name` unless it is installed. Nothing is imported."""
    package, *submodules = module_name.split(".")
    with suppress(ImportError, ValueError):
        spec = None if package == "__main__" else importlib.util.find_spec(package)
        for submodule in submodules:
            directories = spec and spec.submodule_search_locations
            spec = PathFinder.find_spec(submodule, list(directories)) if directories else None
        if spec and spec.origin and spec.origin.endswith(".py") and not is_installed(spec.origin):
            return Path(spec.origin)
    return None


def compute_module_digests(module_names: Iterable[str]) -> dict[str, str]:
    """Return the source digest of each user module in `module_names` or imported by one."""
    digests: dict[str, str] = {}
    pending_names = list(module_names)
    while pending_names:
        name = pending_names.pop()
        if name not in digests and (path := _find_user_source(name)):
            parent = name.rpartition(".")[0]
            package = name if path.stem == "__init__" else parent
            digests[name], imported_names = _analyze_source(path.read_bytes(), package)
            pending_names += [parent, *imported_names]
    return dict(sorted(digests.items()))


@lru_cache(maxsize=256)
def _analyze_source(content: bytes, package: str) -> tuple[str, tuple[str, ...]]:
    """Return the syntax digest of a module in `package`, and the names that it may import."""
    tree = ast.parse(content)
    digest = storage.compute_digest(source.serialize_syntax(tree))
    return digest, tuple(_list_imports(tree, package))


def _list_imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield the absolute names that `tree`, a module in `package`, may import as modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def unload_modules(expected_digests: Mapping[str, str]) -> None:
    """Unload the user's modules, whose code or cached data may be from a previous run.

    Raise `RunStopped` if the source of one differs from `expected_digests`.
    """
    if not expected_digests:
        return
    for name in expected_digests:
        sys.modules.pop(name, None)
    importlib.invalidate_caches()
    for name, digest in compute_module_digests(expected_digests).items():
        if digest != expected_digests.get(name, digest):
            raise RunStopped(
                f"the source of module {name} differs between the client and a worker; "
                "copy it to every worker"
            )
