"""Find the entries of a call in a study without registering them, for calls that only read."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from wsi import storage
from wsi.errors import SlideError
from wsi.io.cohort import SlideInput
from wsi.slides.fingerprint import compute_fingerprint
from wsi.study.state import Study


def match_registered_slides(study: Study, entries: Sequence[SlideInput]) -> list[SlideInput]:
    """Return `entries` with the names of the slides of `study` that have their pixels, or ""."""
    slides_by_address = {(s.place.address, s.scene): s for s in study.slides.values()}
    names_by_content = {(s.content, s.scene): s.name for s in study.slides.values()}

    def find_name(entry: SlideInput) -> str:
        slide = slides_by_address.get((storage.compute_url_digest(entry.url), entry.scene))
        with suppress(SlideError):
            content = compute_fingerprint(entry.url, slide.stamp if slide else None).content
            if content is not None and not (slide and slide.matches_digest(content)):
                return names_by_content.get((content, entry.scene), "")
        return slide.name if slide else ""

    names = storage.map_concurrently(find_name, entries)
    return [replace(entry, name=name) for entry, name in zip(entries, names, strict=True)]
