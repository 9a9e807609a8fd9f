"""The index: a compacted copy of each document collection, which replaces one read per document.

The documents stay authoritative. An entry is used only while the collection's listing reports the
version from which it was read, so a stale, corrupt or missing index costs time but changes no
result, and any process may rewrite it without a lock.
"""

from collections.abc import Callable, Mapping
from compression import zstd
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec

import wsi
from wsi import storage
from wsi.study.records import Document, decode_model, encode_model
from wsi.study.store import CollectionName, Store

_COMPRESSION_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


class _IndexFile[D](msgspec.Struct):
    versions: dict[str, str]
    documents: list[D | None]
    """In the order of `versions`, without the values of their `shared_fields`."""
    shared_values: list[dict[str, Any]]
    shared_indices: list[int]


@dataclass(frozen=True)
class Collection[D: Document]:
    """A snapshot of the documents of one collection."""

    store: Store
    name: CollectionName
    document_type: type[D]
    versions: Mapping[str, str] = field(default_factory=dict)
    documents: Mapping[str, D | None] = field(default_factory=dict)
    """The documents by name, in name order. The value is None for a corrupt document."""
    is_indexed: bool = False
    """Whether the stored index has been read or written with exactly these documents."""

    @property
    def index_url(self) -> str:
        return self.store.get_state_url("index", self.name)

    def refresh_documents(self, is_excluded: Callable[[str], bool] | None = None) -> Self:
        """Return the current snapshot, reading only the documents that have changed.

        Documents whose names satisfy `is_excluded` are omitted.
        """
        versions = self.store.get_document_versions(self.name)
        if is_excluded:
            versions = {name: versions[name] for name in versions if not is_excluded(name)}
        cached = self if self.versions or self.is_indexed else self.read_index()
        if versions == cached.versions:
            return cached
        changed_names = [
            name for name, version in versions.items() if cached.versions.get(name) != version
        ]
        documents = dict(cached.documents)
        previous = None
        for name, document in self.store.load_documents(
            self.document_type, self.name, changed_names
        ):
            documents[name] = previous = _share_values(document, previous)
        # A document that was deleted after the listing is absent, not corrupt.
        names = sorted(
            name
            for name in versions
            if documents[name] is not None or self.store.has_document(self.name, name)
        )
        return replace(
            self,
            versions={name: versions[name] for name in names},
            documents={name: documents[name] for name in names},
            is_indexed=False,
        )

    def read_index(self) -> Self:
        """Return the snapshot in the stored index, which is empty if the index is unusable."""
        try:
            content = storage.read_file(self.index_url)
            package_version, _, payload = zstd.decompress(content).partition(b"\n")
            # Documents are indexed after migration, which depends on the release.
            if package_version != wsi.__version__.encode():
                return self
            file_type = _IndexFile[self.document_type]  # type: ignore[name-defined]
            index = msgspec.msgpack.decode(payload, type=file_type, dec_hook=decode_model)
        except OSError, zstd.ZstdError, msgspec.DecodeError:
            return self
        for document, shared_index in zip(index.documents, index.shared_indices, strict=True):
            for name, value in index.shared_values[shared_index].items():
                setattr(document, name, value)
        documents = dict(zip(index.versions, index.documents, strict=True))
        return replace(self, versions=index.versions, documents=documents, is_indexed=True)

    def write_index(self) -> Self:
        """Store this snapshot as the index, unless it is stored already."""
        if self.is_indexed:
            return self
        encoder = msgspec.msgpack.Encoder(enc_hook=encode_model)
        index = _IndexFile[msgspec.Raw]({}, [], [], [])
        index_by_content: dict[bytes, int] = {}
        for name, document in self.documents.items():
            shared = {key: getattr(document, key) for key in _get_shared_fields(document)}
            empty_values = {key: type(value)() for key, value in shared.items()}
            try:
                shared_content = encoder.encode(shared)
                encoded = encoder.encode(document and document.with_changes(**empty_values))
                name.encode()
            except UnicodeEncodeError, OverflowError:
                # MessagePack has no undecodable file names or huge integers, unlike JSON.
                continue
            shared_index = index_by_content.setdefault(shared_content, len(index.shared_values))
            if shared_index == len(index.shared_values):
                index.shared_values.append(shared)
            index.versions[name] = self.versions[name]
            index.documents.append(msgspec.Raw(encoded))
            index.shared_indices.append(shared_index)
        content = f"{wsi.__version__}\n".encode() + encoder.encode(index)
        storage.write_file(self.index_url, zstd.compress(content, options=_COMPRESSION_OPTIONS))
        return replace(self, is_indexed=True)


def _share_values[D: Document](document: D | None, other: D | None) -> D | None:
    """Return `document`, referencing the equal `shared_fields` of `other` to save memory."""
    for name in _get_shared_fields(other) if document else ():
        if getattr(document, name) == getattr(other, name):
            setattr(document, name, getattr(other, name))
    return document


def _get_shared_fields(document: Document | None) -> tuple[str, ...]:
    return document.shared_fields if document else ()
