"""Tracking of each slide's manifest rows. Passing a manifest again replaces its earlier rows."""

from collections.abc import Sequence

from wsi import storage
from wsi.io.cohort import SlideInput
from wsi.study.records import FileLocation, ManifestRow, SlideRecord


class ManifestSet:
    """The manifests of one call, which are matched to stored rows even after they have moved."""

    def __init__(
        self, output_url: str, slides: Sequence[tuple[SlideInput, SlideRecord | None]]
    ) -> None:
        urls = {url for entry, _ in slides for url in entry.manifests}
        self._locations = {url: FileLocation.from_url(url, output_url) for url in urls}
        self._addresses = {location.address for location in self._locations.values()}
        same_name_manifests = {
            row.manifest.address: row.manifest
            for entry, slide in slides
            for row in (slide.listings if slide else ())
            if row.manifest
            and storage.get_file_name(row.manifest.source)
            in map(storage.get_file_name, entry.manifests)
        }
        self._addresses |= {
            address
            for address, location in same_name_manifests.items()
            if address not in self._addresses and location.is_missing()
        }

    def _contains_manifest(self, location: FileLocation) -> bool:
        relative_paths = (manifest.relative for manifest in self._locations.values())
        return location.address in self._addresses or bool(
            location.relative and location.relative in relative_paths
        )

    def update_rows(
        self, previous_rows: Sequence[ManifestRow], entry: SlideInput | None
    ) -> list[ManifestRow]:
        """Return a slide's `previous_rows`, updated with its input `entry` in this call.

        `entry` is None if the call does not include the slide.
        """
        retained_rows = [
            row
            for row in previous_rows
            if not (row.manifest and self._contains_manifest(row.manifest))
        ]
        if entry is None:
            return retained_rows
        new_row = ManifestRow(patient=entry.patient, mpp=entry.mpp, metadata=entry.metadata)
        manifest_rows = [row for row in retained_rows if row.manifest]
        if entry.manifests:
            # Manifest rows replace the row of a slide that was passed by its path.
            new_rows = [
                new_row.with_changes(manifest=self._locations[url]) for url in entry.manifests
            ]
            return manifest_rows + new_rows
        if entry.patient is not None or entry.metadata:
            return [*manifest_rows, new_row]
        # A path or a `Slide` object does not change the stored patient and metadata.
        direct_row = next((row for row in retained_rows if not row.manifest), new_row).with_changes(
            mpp=entry.mpp
        )
        if manifest_rows and direct_row == ManifestRow():
            return manifest_rows
        return [*manifest_rows, direct_row]
