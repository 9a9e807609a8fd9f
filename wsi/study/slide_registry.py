"""The slide registry: which slides are in a study, under which name, and with which identity."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from wsi import storage
from wsi.errors import WsiError
from wsi.io.cohort import SlideInput
from wsi.slides.fingerprint import Fingerprint, compute_file_stamp, compute_fingerprint
from wsi.storage.digests import get_prefix
from wsi.study import listings, migration
from wsi.study.moved_slides import NewFile, match_moved_slides
from wsi.study.records import FileLocation, SlideRecord
from wsi.study.slide_names import find_ambiguous_stems, generate_names
from wsi.study.state import Study

_log = logging.getLogger("wsi")


@dataclass
class _Registration:
    """The intermediate state of one slide in `register_slides`."""

    entry: SlideInput
    location: FileLocation
    slide: SlideRecord | None = None
    fingerprint: Fingerprint | None = None
    error: WsiError | None = None

    def read_fingerprint(self) -> None:
        known_stamp = self.slide.stamp if self.slide else None
        try:
            self.fingerprint = compute_fingerprint(self.entry.url, known_stamp)
        except WsiError as error:
            self.error = error


def find_unchanged_files(study: Study, urls: Collection[str]) -> set[str]:
    """Return those `urls` that are analyzed, unmodified slides of one file and one scene.

    They need not be opened, so a rerun costs at most one request for each.
    """
    analyzed_names = {name for name, _ in study.finished_records}
    stamp_by_address = {
        slide.place.address: slide.stamp
        for slide in study.registry.values()
        if slide.scene is None and slide.name in analyzed_names
    }
    stamps = {url: stamp_by_address.get(storage.compute_url_digest(url)) for url in urls}
    file_infos = storage.find_file_infos([url for url in urls if stamps[url]])
    return {url for url, info in file_infos.items() if compute_file_stamp(url, info) == stamps[url]}


def register_slides(
    study: Study,
    entries: Sequence[SlideInput],
    own_urls: Collection[str],
    unchanged_urls: Collection[str] = (),
) -> tuple[list[SlideInput], dict[str, WsiError]]:
    """Update the registry of `study` with the `entries` of a call.

    `own_urls` are the files of this shard. Others are read only if they may be registered slides
    that have moved, and are ignored if `study` excludes their slides.
    Return the entries with their registered names and pixel sizes, and the error of each
    unreadable slide by name.
    """
    registrations = [
        _Registration(e, FileLocation.from_url(e.url, study.store.url)) for e in entries
    ]
    unmatched = {(slide.place.address, slide.scene): slide for slide in study.registry.values()}
    for item in registrations:
        item.slide = unmatched.pop((item.location.address, item.entry.scene), None)
        if item.slide and item.entry.url in unchanged_urls:
            item.fingerprint = Fingerprint(item.slide.stamp, None)
    if study.is_excluded:
        registrations = [item for item in registrations if item.entry.url in own_urls]
    new_items = [item for item in registrations if not item.slide]
    storage.map_concurrently(
        _Registration.read_fingerprint,
        (
            item
            for item in registrations
            if not item.fingerprint
            and (item.entry.url in own_urls or (unmatched and not item.slide))
        ),
    )
    new_files = [NewFile(item.entry, item.location, item.fingerprint) for item in new_items]
    for index, slide in match_moved_slides(new_files, unmatched.values()).items():
        new_items[index].slide = slide

    manifests = listings.ManifestSet(study.store.url, [(i.entry, i.slide) for i in registrations])
    save_slide = partial(_save_slide, study, manifests, find_ambiguous_stems(entries))
    named_entries = storage.map_concurrently(save_slide, registrations)
    if not study.is_excluded:
        _unregister_slides(study, manifests, named_entries)
    pairs = zip(named_entries, registrations, strict=True)
    return named_entries, {entry.name: item.error for entry, item in pairs if item.error}


def has_changed(url: str, slide: SlideRecord) -> bool:
    """Return whether the pixels at `url` differ from those of `slide`. Raise if unreadable."""
    content = compute_fingerprint(url, slide.stamp).content
    return content is not None and not slide.matches_digest(content)


def _save_slide(
    study: Study,
    manifests: listings.ManifestSet,
    ambiguous_stems: Collection[str],
    item: _Registration,
) -> SlideInput:
    """Store the slide of `item`, and return its entry with the registered name and pixel size."""

    def update_slide(slide: SlideRecord) -> SlideRecord:
        rows = manifests.update_rows(slide.listings, item.entry)
        return _apply_fingerprint(slide, item).with_changes(place=item.location, listings=rows)

    item.slide = item.slide or _claim_name(study, item, ambiguous_stems, update_slide)
    if not (item.fingerprint or item.error) and update_slide(item.slide) != item.slide:
        # Saving another shard's slide unread could revert the fingerprint that it has just stored.
        item.read_fingerprint()
    if (slide := update_slide(item.slide)) != item.slide:
        study.store.save_slide_record(slide)
    study.registry[slide.name] = slide
    return replace(item.entry, name=slide.name, mpp=slide.mpp)


def _claim_name(
    study: Study,
    item: _Registration,
    ambiguous_stems: Collection[str],
    update_slide: Callable[[SlideRecord], SlideRecord],
) -> SlideRecord:
    """Atomically register `item` under the first free name, and return the stored slide."""
    names = generate_names(item.entry, ambiguous_stems)
    while True:
        slide = update_slide(
            SlideRecord(name=next(names), place=item.location, scene=item.entry.scene)
        )
        if study.store.save_slide_record(slide, overwrite=False):
            return slide
        owner = study.store.load_slide_record(slide.name)
        if owner is None:
            # The document is corrupt; without listings, the caller writes it again.
            return slide.with_changes(listings=[])
        if (owner.place.address, owner.scene) == (slide.place.address, slide.scene):
            return owner


def _apply_fingerprint(slide: SlideRecord, item: _Registration) -> SlideRecord:
    """Return `slide` with the fingerprint of `item`, and a new version if its pixels may differ."""
    fingerprint = item.fingerprint
    if fingerprint is None or (content := fingerprint.content) is None:
        return slide
    is_modified = (
        slide.content is not None
        and slide.place.address == item.location.address
        and get_prefix(fingerprint.stamp) != get_prefix(slide.stamp)
    )
    initial_content, version = slide.initial_content, slide.version or content
    if not slide.matches_digest(content):
        initial_content, version = initial_content or slide.content, content
    elif is_modified and not fingerprint.is_exhaustive:
        # Equal samples and tile sizes do not prove that a modified file has the same pixels.
        version = storage.compute_digest(f"{content}{fingerprint.stamp}")
    elif is_modified and content != slide.content:
        # Format 2 only sampled this uncompressed file, and its samples may all be background.
        initial_content, version = slide.content, content
    return slide.with_changes(
        **fingerprint._asdict(), initial_content=initial_content or content, version=version
    )


def _unregister_slides(
    study: Study, manifests: listings.ManifestSet, entries: Sequence[SlideInput]
) -> None:
    """Unlist deleted manifest rows, mistyped paths, and files that `entries` split into scenes."""
    names = {entry.name for entry in entries}
    absent_slides = [slide for name, slide in study.registry.items() if name not in names]
    manifest_rows = {entry.name: entry for entry in entries if entry.manifests}
    deleted_rows = migration.find_removed_rows(study, manifest_rows, absent_slides)
    split_addresses = {storage.compute_url_digest(entry.url) for entry in entries if entry.scene}
    mistyped_names = _find_mistyped_paths(study, absent_slides)
    removed_names = []
    for slide in absent_slides:
        rows = manifests.update_rows(slide.listings, None)
        if slide.name in mistyped_names:
            rows = [row for row in rows if row.manifest]
        is_split = slide.scene is None and slide.place.address in split_addresses
        if is_split or slide.name in deleted_rows:
            rows = []
        if rows != slide.listings:
            study.registry[slide.name] = slide.with_changes(listings=rows)
            study.store.save_slide_record(study.registry[slide.name])
            removed_names += [] if rows else [slide.name]
    if removed_names:
        _log.warning(
            "No longer in the study: %s. Any results stay on disk until wsi forget",
            ", ".join(removed_names),
        )


def _find_mistyped_paths(study: Study, slides: Sequence[SlideRecord]) -> set[str]:
    """Return the names of those `slides` that have failed, have no result and do not exist."""
    failures = {a.slide: a.error_code for a in study.attempts.values() if a.error}
    failed_names = failures.keys() - {name for name, _ in study.finished_records}
    return {
        slide.name
        for slide in slides
        if slide.name in failed_names and slide.listings
        # A request to a store that was unreachable would delay every later run.
        if storage.is_local(slide.place.source) or failures[slide.name] == "not_found"
        if slide.place.is_missing()
    }
