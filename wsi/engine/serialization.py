"""Send a workload, including the user's functions, from the client to the workers."""

import io
import os
import pickle
import platform
import threading
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, Self

import cloudpickle

import wsi
from wsi import storage
from wsi.engine import file_access, modules, process_settings
from wsi.engine.workload import AnyWorkload
from wsi.errors import RunStopped, UsageError
from wsi.types import Json

_CACHED_FUNCTION_TYPE = type(cache(print))
_LOAD_LOCK = threading.RLock()


@dataclass(frozen=True)
class SerializedWorkload:
    """A pickled workload, which each process deserializes once."""

    run_id: str
    package_version: str
    client_process: tuple[str, int]
    payload: bytes = field(repr=False, compare=False)
    module_digests: dict[str, str] = field(repr=False, compare=False)
    storage_options: Json = field(repr=False, compare=False)

    @classmethod
    def from_workload(cls, workload: AnyWorkload) -> Self:
        """Pickle `workload`. Raise `UsageError` if it references an unpicklable object."""
        buffer = io.BytesIO()
        try:
            _Pickler(buffer).dump(workload)
        except Exception as error:
            raise UsageError(
                f"the function cannot be sent to workers ({error}); "
                "create unpicklable objects in setup()"
            ) from error
        return cls(
            run_id=uuid.uuid4().hex,
            package_version=wsi.__version__,
            client_process=_identify_process(),
            payload=buffer.getvalue(),
            module_digests=dict(workload.module_digests),
            storage_options=storage.get_storage_options(),
        )

    def load_workload(self) -> AnyWorkload:
        """Return this process's instance of the workload."""
        with _LOAD_LOCK:
            return _deserialize_workload(self)


@lru_cache(maxsize=2)
def _deserialize_workload(serialized: SerializedWorkload) -> AnyWorkload:
    """Validate this worker, which may have joined at any time, and unpickle the workload."""
    worker = f"worker {platform.node()}"
    if serialized.package_version != wsi.__version__:
        raise RunStopped(
            f"{worker} has wsi {wsi.__version__}, but the client has "
            f"{serialized.package_version}; install the same version on every host"
        )
    if serialized.client_process != _identify_process():
        modules.unload_modules(serialized.module_digests)
    # Unpickling imports the user's modules, which may load data files.
    with file_access.record_accesses() if serialized.module_digests else nullcontext() as accesses:
        workload: AnyWorkload = pickle.loads(serialized.payload)
    if storage.is_local(workload.shared_file) and not storage.path_exists(workload.shared_file):
        raise RunStopped(
            f"{workload.shared_file} does not exist on {worker}; "
            "set out to a shared directory or an object store URL"
        )
    if accesses:
        workload.register_accesses(accesses)
    process_settings.prepare_process()
    return workload


def _identify_process() -> tuple[str, int]:
    return platform.node(), os.getpid()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles cached functions of scripts by value, because workers cannot import them by name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _CACHED_FUNCTION_TYPE) and (
            value.__module__ == "__main__" or "<locals>" in value.__wrapped__.__qualname__
        ):
            return _create_cached_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _create_cached_function(function: Callable[..., Any], options: Json) -> Callable[..., Any]:
    return lru_cache(**options)(function)
