"""Copies of a run's auxiliary input files, with which a corrected slide is analyzed again."""

from collections.abc import Iterable, Mapping

from wsi import storage
from wsi.study.records import Record
from wsi.study.store import Store


def copy_input_files(store: Store, slide: str, files: Mapping[str, str]) -> dict[str, str]:
    """Copy the region, TMA map and core `files` of `slide`. Return the copies' names by role."""
    directory, names = store.get_state_url("given", slide), {}
    for role, url in files.items():
        # Readers select the format by up to two suffixes, as in .geojson.gz.
        names[role] = _copy_file(
            url, directory, ".".join(storage.get_file_name(url).split(".")[1:][-2:])
        )
    return names


def get_input_urls(store: Store, record: Record) -> dict[str, str]:
    """Return the URLs of the copied input files of `record`, by role."""
    return {
        role: store.get_state_url("given", record.slide, name)
        for role, name in record.given.items()
    }


def copy_models(store: Store, files: Iterable[str]) -> None:
    """Copy the user's model `files` into `store`."""
    for file in files:
        _copy_file(storage.resolve_location(file), store.get_state_url("models"), "model")


def get_model_urls(store: Store, record: Record) -> list[str]:
    """Return the URLs of the copies of the user's models with which `record` was computed."""
    digests = (value for key, value in record.recipe.items() if key.endswith("_model"))
    return list(
        filter(storage.path_exists, (store.get_state_url("models", f"{d}.model") for d in digests))
    )


def _copy_file(url: str, directory: str, suffix: str) -> str:
    """Copy the file at `url` to ``DIGEST.SUFFIX`` in `directory`, and return that name."""
    content = storage.read_file(url)
    name = f"{storage.compute_digest(content)}.{suffix}"
    with storage.convert_storage_errors(directory):
        if not storage.path_exists(f"{directory}/{name}"):
            storage.write_file(f"{directory}/{name}", content)
    return name
