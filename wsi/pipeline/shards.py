"""Coordination of the shards of an array job, so that their total cost is linear in its slides.

One shard, the leader, registers the slides of all shards. The others, the followers, load and
register only their own, and leave the cohort files to the shard that finishes last.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from wsi import storage
from wsi.io.cohort import SlideInput
from wsi.pipeline.job import Job
from wsi.pipeline.options import RunOptions
from wsi.study import migration, slide_names
from wsi.study.index import Collection
from wsi.study.records import Document, Record, SlideRecord
from wsi.study.state import Study
from wsi.study.store import Store


class _Leader(Document):
    shard: str | None
    has_registered: bool = False
    """Whether the slides of all shards have been registered and queued."""


@dataclass(frozen=True)
class LeaderElection:
    """The document that identifies the leader of one array job.

    The jobs of the same manifests share a collection. A call with other rows deletes their
    documents, so that a job that is repeated after that call registers its slides again.
    """

    store: Store
    collection: str
    name: str

    @classmethod
    def from_call(
        cls, store: Store, job: Job, files: Sequence[SlideInput], options: RunOptions
    ) -> Self:
        rows = [(storage.compute_url_digest(file.url), file) for file in files]
        rows_key = storage.compute_digest(repr(rows))
        job_key = storage.compute_digest(repr([job.analysis.name, job.recipe]))
        name = f"{rows_key}.{job_key}.{options.shard_slice.step}"
        return cls(store, _get_leader_collection(files) or "leaders/files", name)

    def claim_leadership(self, shard: str | None) -> bool:
        """Return whether `shard` was the first to start. It remains the leader if it restarts."""
        if self.store.write_document(self.collection, self.name, _Leader(shard), overwrite=False):
            return True
        leader = self._load_leader()
        return leader is None or leader.shard == shard

    def is_registration_pending(self) -> bool:
        """Return whether the leader is still registering slides, or was killed while it did."""
        leader = self._load_leader()
        return leader is not None and not leader.has_registered

    def mark_registered(self) -> None:
        if (leader := self._load_leader()) and not leader.has_registered:
            leader = leader.with_changes(has_registered=True)
            self.store.write_document(self.collection, self.name, leader)

    def _load_leader(self) -> _Leader | None:
        return self.store.load_document(_Leader, self.collection, self.name)


def _get_leader_collection(files: Sequence[SlideInput]) -> str | None:
    """Return the collection of the array jobs with the manifests of `files`; None without any."""
    manifest_urls = {url for file in files for url in file.manifests}
    addresses = sorted(map(storage.compute_url_digest, manifest_urls))
    return f"leaders/{storage.compute_digest(repr(addresses))}" if addresses else None


@dataclass(frozen=True)
class Shard:
    """The input files that one call processes. All scenes of a file are in the same shard."""

    own_urls: frozenset[str]
    other_urls: frozenset[str] = frozenset()
    is_leader: bool = True
    election: LeaderElection | None = None

    @classmethod
    def join_call(
        cls, store: Store, job: Job, files: Sequence[SlideInput], options: RunOptions
    ) -> Self:
        """Select the `files` of ``options.shard``, and lead the call unless another shard does."""
        urls = list(dict.fromkeys(file.url for file in files))
        own_urls = frozenset(urls[options.shard_slice])
        other_urls = frozenset(urls) - own_urls
        if not other_urls or options.dry_run or migration.needs_migration(store):
            return cls(own_urls, other_urls)
        election = LeaderElection.from_call(store, job, files, options)
        return cls(own_urls, other_urls, election.claim_leadership(options.shard), election)

    @property
    def skipped_urls(self) -> frozenset[str]:
        """The files that this shard neither opens nor registers."""
        return frozenset() if self.is_leader else self.other_urls

    def select_entries(self, entries: Sequence[SlideInput]) -> list[SlideInput]:
        return [entry for entry in entries if entry.url in self.own_urls]

    def load_study(self, store: Store, files: Sequence[SlideInput]) -> Study:
        """Load the study; for a follower, without the slides of the other shards."""
        if self.is_leader:
            return migration.load_study(store)
        slides = Collection(store, "slides", SlideRecord).read_index()
        is_excluded = self._build_slide_filter(files, slides)
        return migration.load_study(store, {"slides": slides}, is_excluded)

    def _build_slide_filter(
        self, files: Sequence[SlideInput], slides: Collection[SlideRecord]
    ) -> Callable[[str], bool]:
        """Return a test of whether a casefolded name is that of another shard's slide.

        A slide keeps its name if its file is renamed, so indexed slides are identified by their
        files. The names of the others, which this job registers, are predicted.
        """
        is_other_by_address = {
            storage.compute_url_digest(file.url): file.url in self.other_urls for file in files
        }
        is_other_by_prediction = {
            name.casefold(): file.url in self.other_urls
            for file, name in zip(files, slide_names.predict_names(files), strict=True)
        }

        def is_other_slide(name: str) -> bool:
            if slide := slides.documents.get(name):
                if slide.place.address in is_other_by_address:
                    return is_other_by_address[slide.place.address]
                # The file may have moved to another shard, or been renamed to a file of this one.
                stem = slide_names.get_file_stem(SlideInput(slide.place.source))
                return is_other_by_prediction.get(stem, False)
            # Remove suffixes such as ``-SCENE``.
            while name and name not in is_other_by_prediction:
                name = name.rpartition("-")[0]
            return is_other_by_prediction.get(name, False)

        return is_other_slide

    def complete_registration(self, store: Store, entries: Sequence[SlideInput]) -> None:
        """Record that the `entries` of all shards are registered, replacing earlier rows."""
        if self.election:
            self.election.mark_registered()
        if collection := _get_leader_collection(entries):
            rows_key = self.election and self.election.name.partition(".")[0]
            for name in store.get_document_versions(collection):
                if name.partition(".")[0] != rows_key:
                    store.remove_document(collection, name)

    def has_unfinished_peers(self, study: Study, analysis: str) -> bool:
        """Return whether another shard's slide is waiting or running. `study` is a follower's."""
        store, is_excluded = study.store, study.is_excluded
        assert is_excluded is not None
        other_addresses = set(map(storage.compute_url_digest, self.other_urls))

        def is_unfinished(attempt_name: str) -> bool:
            attempt = store.load_record(attempt_name, "attempts")
            if attempt is None or attempt.status == "failed":
                return False
            if not attempt.supersedes(store.load_finished_record(attempt)):
                return False
            # The name may only resemble that of another shard's slide, as "a-2" resembles "a".
            slide = store.load_slide_record(attempt.slide)
            return bool(slide and slide.listings and slide.place.address in other_addresses)

        indexed_attempts = Collection(store, "attempts", Record).read_index()
        failed_versions = {
            name: indexed_attempts.versions[name]
            for name, attempt in indexed_attempts.documents.items()
            if attempt and attempt.status == "failed"
        }
        names = [
            name
            for name, version in store.get_document_versions("attempts").items()
            if name.endswith(f".{analysis}") and failed_versions.get(name) != version
            if is_excluded(name.rpartition(".")[0].casefold())
        ]
        # In a fixed order, every shard would read the same new failures first.
        random.shuffle(names)
        return any(map(is_unfinished, names))
