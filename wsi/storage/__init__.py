"""File access by path or URL: retried reads, atomic writes, and URLs without credentials."""

from wsi.storage.access import (
    call_with_retries,
    map_concurrently,
    describe_error,
    is_not_found,
    get_file_system,
    get_url_options,
    get_storage_options,
    convert_storage_errors,
    use_storage_options,
    open_zarr_store,
)
from wsi.storage.credentials import bind_credentials, redact_urls
from wsi.storage.reads import (
    content_digest,
    path_exists,
    get_file_info,
    list_directory,
    read_file,
    read_ranges,
    get_file_version,
    list_files_recursively,
)
from wsi.storage.urls import compute_url_digest, compute_digest, get_file_name, is_http, is_local, resolve_location
from wsi.storage.writes import create_staging_directory, commit_path, remove_path, remove_stale_files, create_empty_file, write_file, write_atomically

__all__ = [
    "compute_url_digest",
    "bind_credentials",
    "call_with_retries",
    "map_concurrently",
    "content_digest",
    "describe_error",
    "compute_digest",
    "create_staging_directory",
    "path_exists",
    "get_file_name",
    "get_file_info",
    "is_http",
    "is_local",
    "is_not_found",
    "list_directory",
    "get_file_system",
    "commit_path",
    "get_url_options",
    "get_storage_options",
    "read_file",
    "read_ranges",
    "redact_urls",
    "remove_path",
    "resolve_location",
    "convert_storage_errors",
    "remove_stale_files",
    "create_empty_file",
    "use_storage_options",
    "get_file_version",
    "list_files_recursively",
    "write_file",
    "write_atomically",
    "open_zarr_store",
]
