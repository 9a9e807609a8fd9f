"""Read the stored registration of a slide. Records must have their corrections applied."""

from typing import TYPE_CHECKING

from wsi import storage
from wsi.study.records import Record
from wsi.study.store import Store

if TYPE_CHECKING:
    from wsi.registration.transform import Transform

ANALYSIS_NAME = "registration"
TRANSFORM_FILE_NAME = "transform.json"


def get_reference_name(record: Record) -> str | None:
    """Return the study's name of the fixed slide, or None if `record` has none or was rejected."""
    return record.measures.get("reference_slide")


def find_registration_problem(record: Record | None) -> str | None:
    """Return the reason why the transform of `record` must not be used, or None if it may be."""
    if record is None or record.status != "done":
        return "it has no finished registration; run wsi register with the same output directory"
    if record.measures.get("status") == "rejected":
        return "a reviewer rejected its registration"
    if reason := record.measures.get("needs_review"):
        return f"its registration needs review: {reason}"
    if TRANSFORM_FILE_NAME not in record.files:
        return "it has no transform to a reference slide"
    return None


def get_transform_url(store: Store, record: Record) -> str:
    """Return the URL of the transform file of `record`."""
    return store.get_file_url(record.slide, record.files[TRANSFORM_FILE_NAME].path)


def read_transform(url: str) -> Transform:
    """Read the transform file at `url`, which maps a slide to its reference."""
    from wsi.registration.transform import Transform

    return Transform.from_json(storage.read_file(url))
