"""A workaround for the exit handlers of adlfs, the fsspec file system of Azure."""

import weakref
from typing import Any


def disable_exit_finalizers(file_system: Any) -> None:
    """Stop an adlfs `file_system`, or the target of a chain, from closing its clients at exit.

    Its finalizers need fsspec's event loop, which has stopped by then, or which an asynchronous
    instance never had. Each would print a traceback.
    """
    while file_system is not None:
        if any(cls.__module__.startswith("adlfs.") for cls in type(file_system).__mro__):
            for reference in weakref.getweakrefs(file_system):
                if isinstance(finalizer := reference.__callback__, weakref.finalize):
                    finalizer.atexit = False
        file_system = getattr(file_system, "sync_fs", None) or getattr(file_system, "fs", None)
