"""Resolution of a manifest's `reference` column, which names the fixed slide of a serial section.

The column is ordinary metadata for every analysis that does not request its slides' references.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from wsi import storage
from wsi.errors import UsageError
from wsi.io.cohort import SlideInput, resolve_manifest_path
from wsi.slides.fingerprint import compute_fingerprint
from wsi.types import Json


def check_reference_column(entries: Sequence[SlideInput]) -> None:
    """Raise `UsageError` if none of `entries` names a reference."""
    if not any(entry.reference_cell for entry in entries):
        raise UsageError(
            "no slide has a reference; give a manifest whose reference column names the fixed "
            "slide of each section"
        )


def attach_references(entries: Sequence[SlideInput]) -> list[SlideInput]:
    """Return `entries` with the `reference` of each row that names a slide other than itself."""
    entries_by_key: dict[str, list[SlideInput]] = defaultdict(list)
    for entry in entries:
        names = {entry.stem.casefold(), storage.get_file_name(entry.url).casefold()}
        for key in (storage.compute_url_digest(entry.url), *names):
            entries_by_key[key].append(entry)
    return [replace(entry, reference=_find_reference(entry, entries_by_key)) for entry in entries]


def _find_reference(
    entry: SlideInput, entries_by_key: dict[str, list[SlideInput]]
) -> SlideInput | None:
    """Return the row with the path or name in the cell of `entry`, or else the file at the path."""
    if not (text := entry.reference_cell):
        return None
    manifest_url = entry.manifests[0] if entry.manifests else storage.resolve_location("manifest")
    url = resolve_manifest_path(text, manifest_url)
    matches = entries_by_key.get(storage.compute_url_digest(url))
    if not matches and text.casefold() in entries_by_key and not storage.path_exists(url):
        matches = entries_by_key[text.casefold()]
    if not matches:
        return SlideInput(storage.bind_credentials(url), default_mpp=entry.default_mpp)
    if len(matches) > 1:
        raise UsageError(
            f"the reference {storage.redact_urls(text)!r} of {entry.stem} matches {len(matches)} "
            f"slides; give its path, or for a scene a name such as {matches[0].stem}"
        )
    return None if matches[0] is entry else replace(matches[0], reference_cell=None)


def fingerprint_reference(reference: SlideInput) -> Json:
    """Return the values that identify the pixels of `reference` at any location."""
    content = compute_fingerprint(reference.url).content
    return {"content": content, "scene": reference.scene, "mpp": reference.mpp}
