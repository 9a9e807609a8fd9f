"""Reader of QuPath GeoJSON and ASAP and ImageScope XML, plain or compressed, and of GeoParquet."""

import gzip
import io
import re
import zipfile
from typing import TYPE_CHECKING

from wsi import limits, storage
from wsi.errors import SlideError
from wsi.io.annotations.annotation import Annotation
from wsi.io.annotations.qupath_geojson import parse_geojson
from wsi.io.annotations.xml_annotations import UnsupportedFormatError, parse_xml

if TYPE_CHECKING:
    from wsi.slides.slide import Slide

_UNCOMPRESSED_SUFFIXES = (".geojson", ".json", ".xml")
_PARQUET_SUFFIXES = (".parquet", ".geoparquet")
SUFFIXES = (
    *(".geojson", ".json", ".geojson.gz", ".json.gz", ".geojson.zip", ".zip", ".xml"),
    *_PARQUET_SUFFIXES,
)
_XML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<")
_SUPPORTED_FORMATS = "export GeoJSON from QuPath, or XML from ASAP or ImageScope"


def read_annotations(
    url: str, slide: Slide | None = None, *, detections: bool = False
) -> list[Annotation]:
    """Read every object that has a geometry from `url`, and repair self-intersections.

    Coordinates are full-resolution pixels of `slide`. Without `slide`, ASAP coordinates remain
    relative to the scanner's canvas. `detections` includes QuPath's detection objects.
    """
    file_name, is_xml = "", False
    try:
        file_name, content = _read_decompressed(url)
        if file_name.endswith(_PARQUET_SUFFIXES):
            from wsi.io.annotations.shape_tables import parse_geoparquet

            return parse_geoparquet(content)
        is_xml = file_name.endswith(".xml") or bool(_XML_START.match(content))
        if is_xml:
            return parse_xml(content, slide.header.origin if slide else (0, 0))
        return parse_geojson(content, detections=detections)
    except (OSError, EOFError, zipfile.BadZipFile) as error:
        reason = storage.describe_error(error)
    except UnsupportedFormatError as error:
        reason = f"{error} annotations are not supported; {_SUPPORTED_FORMATS}"
    except Exception as error:
        detail = (
            f"{error} is missing" if isinstance(error, KeyError) else storage.describe_error(error)
        )
        if is_xml:
            reason = f"not valid ASAP or ImageScope XML ({detail})"
        elif file_name.endswith(_PARQUET_SUFFIXES):
            reason = f"not valid GeoParquet ({detail})"
        elif file_name.endswith(_UNCOMPRESSED_SUFFIXES):
            reason = f"not valid GeoJSON ({detail}); export it again from QuPath"
        else:
            reason = f"the file format is not supported; {_SUPPORTED_FORMATS}"
    raise SlideError(f"{url}: {reason}")


def _read_decompressed(url: str) -> tuple[str, bytes]:
    """Return the lower-case name and the content of `url`, or of the file compressed in it."""
    name, max_bytes = storage.get_file_name(url).lower(), limits.REGION_FILE_BYTES
    content = storage.read_file(url, max_bytes)
    if name.endswith(".gz"):
        name, content = name[:-3], gzip.GzipFile(fileobj=io.BytesIO(content)).read(max_bytes + 1)
    elif name.endswith(".zip"):
        archive = zipfile.ZipFile(io.BytesIO(content))
        name = _get_single_member(archive)
        content = archive.open(name).read(max_bytes + 1)
    if len(content) > max_bytes:
        raise OSError(f"the decompressed size exceeds the limit of {max_bytes // 2**20} MB")
    return name.lower(), content


def _get_single_member(archive: zipfile.ZipFile) -> str:
    """Return the one annotation file in `archive`. Several may belong to different slides."""
    names = [
        name
        for name in archive.namelist()
        if name.lower().endswith(_UNCOMPRESSED_SUFFIXES) and not name.startswith("__MACOSX/")
    ]
    if len(names) != 1:
        raise OSError(f"the archive contains {len(names)} GeoJSON or XML files; expected 1")
    return names[0]
