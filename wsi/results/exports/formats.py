"""Serializers for the CSV, GeoJSON and OME-Zarr formats of `wsi export`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

import imagecodecs
import pyarrow as pa
import pyarrow.csv

from wsi import registry
from wsi.io import geojson, parquet, spreadsheets
from wsi.results.slide import SlideResults
from wsi.types import Json, OmeVersion

Format = Literal["geojson", "csv", "ome-zarr", "anndata", "spatialdata", "trident", "stamp", "html"]


class TextFormat(ABC):
    """A format with one file per table, whose rows are serialized in independent chunks."""

    suffix: str

    @abstractmethod
    def select_columns(self, name: str, schema: pa.Schema) -> list[str]:
        """Return the columns of table `name` to export; empty if the format cannot hold it."""

    @abstractmethod
    def serialize_rows(self, name: str, rows: pa.Table, provenance: Json) -> bytes:
        """Serialize `rows` of table `name` as one chunk."""

    @abstractmethod
    def stream_file(self, columns: list[str], chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the bytes of the complete file that consists of `chunks`."""


class Csv(TextFormat):
    suffix = ".csv"

    def select_columns(self, name: str, schema: pa.Schema) -> list[str]:
        """Return the scalar columns of `schema`, omitting geometry and nested types."""
        return [
            field.name
            for field in schema
            if not (pa.types.is_nested(field.type) or "binary" in str(field.type))
        ]

    def serialize_rows(self, name: str, rows: pa.Table, provenance: Json) -> bytes:
        escaped_rows = pa.table(
            list(map(spreadsheets.escape_formulas, rows.columns)), rows.column_names
        )
        sink = pa.BufferOutputStream()
        pyarrow.csv.write_csv(escaped_rows, sink, pyarrow.csv.WriteOptions(include_header=False))
        return bytes(sink.getvalue())

    def stream_file(self, columns: list[str], chunks: Iterable[bytes]) -> Iterator[bytes]:
        yield spreadsheets.format_header(columns).encode().replace(b"\r\n", b"\n")
        yield from chunks


@dataclass
class GeoJson(TextFormat):
    gzip: bool

    def __post_init__(self) -> None:
        self.suffix = ".geojson.gz" if self.gzip else ".geojson"

    def select_columns(self, name: str, schema: pa.Schema) -> list[str]:
        return list(schema.names) if get_feature_builder(name, schema.names) else []

    def serialize_rows(self, name: str, rows: pa.Table, provenance: Json) -> bytes:
        build_features = get_feature_builder(name, rows.column_names)
        assert build_features is not None
        return self._compress_chunk(geojson.serialize_features(build_features(rows, provenance)))

    def stream_file(self, columns: list[str], chunks: Iterable[bytes]) -> Iterator[bytes]:
        return geojson.stream_collection(chunks, self._compress_chunk)

    def _compress_chunk(self, text: bytes) -> bytes:
        """Compress `text` as a gzip member; concatenated members form one file (RFC 1952)."""
        return bytes(imagecodecs.gzip_encode(text, level=1)) if self.gzip and text else text


def get_feature_builder(
    name: str, columns: Iterable[str]
) -> Callable[[pa.Table, Json], list[Json]] | None:
    """Return the function that converts rows of table `name` to GeoJSON features, or None.

    A declared table names its function. Other tables become detections if they have x and y.
    """
    if declaration := registry.get_tables().get(name):
        return resolve_name(declaration.geojson) if declaration.geojson else None
    if not {"x", "y"} <= set(columns):
        return None
    return lambda table, _: geojson.create_detections(table, [name] * len(table))


def write_ome_zarr(slide: SlideResults, staging_directory: Path, version: OmeVersion) -> None:
    """Write the maps and label images of `slide` to `staging_directory` as OME-Zarr.

    If a map and a table have the same name, the map gets the suffix ".map" for a declared table,
    and the label image gets ".labels" for the table of a user function.
    """
    from wsi.io import omezarr_overlays

    map_urls, declared_tables = slide.list_urls(".zarr"), registry.get_tables()
    for name, url in map_urls.items():
        suffix = ".map.ome.zarr" if name in declared_tables else ".ome.zarr"
        omezarr_overlays.write_map_image(f"{staging_directory}/{name}{suffix}", url, version)
    for name, url in slide.list_urls(".parquet").items():
        if "geometry" in parquet.read_schema(url).names:
            suffix = (
                ".labels.ome.zarr"
                if name in map_urls and name not in declared_tables
                else ".ome.zarr"
            )
            omezarr_overlays.write_label_image(f"{staging_directory}/{name}{suffix}", url, version)
