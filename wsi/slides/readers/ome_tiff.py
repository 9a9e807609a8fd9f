"""Enumeration of the images of an OME-TIFF, whose pages may be in several files."""

from collections.abc import Callable
from typing import Any

from wsi import limits, storage
from wsi.errors import SlideError
from wsi.slides.readers import metadata, ome, tiff_images
from wsi.slides.readers.tiff_images import TiffImage
from wsi.slides.readers.tiff_level import get_palette_color
from wsi.slides.readers.tiff_page import get_page_shape


class OmeTiff:
    """The OME metadata and pages of `url`. `open_tiff` maps a URL to a tifffile.TiffFile."""

    def __init__(self, url: str, open_tiff: Callable[[str], Any]) -> None:
        self._url, self._open_tiff, self._metadata_url = url, open_tiff, url
        root = metadata.parse_xml(tiff_images.read_description(open_tiff(url).pages.first), "OME")
        self._uuid = root.get("UUID")
        if (link := root.find("{*}BinaryOnly")) is not None:
            self._metadata_url = self._resolve_sibling(link.attrib["MetadataFile"])
            root = metadata.parse_xml(self._read_linked_xml(), "OME")
        self._images = ome.parse_images(root)
        self._links = root.findall(".//{*}TiffData/{*}UUID")

    def _read_linked_xml(self) -> str:
        url = self._metadata_url
        if not storage.path_exists(url):
            raise _make_missing_file_error(url)
        if url.lower().endswith((".ome", ".xml")):
            return metadata.decode_text(storage.read_file(url, limits.TABLE_BYTES))
        return tiff_images.read_description(self._open_tiff(url).pages.first)

    def _resolve_sibling(self, name: str) -> str:
        """Resolve the file `name` relative to the slide; reject paths outside its directory."""
        if name.startswith(("/", "~")) or ":" in name or ".." in name.replace("\\", "/").split("/"):
            raise SlideError(f"its OME metadata points outside its directory, to {name}")
        return storage.resolve_location(name, self._url)

    def _resolve_link(self, link: Any) -> str:
        """Return the URL that the UUID element `link` refers to, allowing for a renamed file."""
        is_single_file = len({other.get("FileName") for other in self._links}) == 1
        if (
            link is None
            or is_single_file
            or link.text == self._uuid
            or "FileName" not in link.attrib
        ):
            return self._url
        return self._resolve_sibling(link.attrib["FileName"])

    def list_companions(self) -> list[str]:
        return sorted({self._metadata_url, *map(self._resolve_link, self._links)} - {self._url})

    def list_images(self) -> list[TiffImage]:
        """Return every image. An unsupported one stores its error until it is selected."""
        images, next_page_index = [], 0
        for image in self._images:
            shape, error = (image.get_size("Y"), image.get_size("X")), image.error
            try:
                pages = self._find_channel_pages(image, next_page_index)
                next_page_index += len(pages) * image.get_size("Z") * image.get_size("T")
            except SlideError as page_error:
                pages, error = [], error or page_error
            if error:
                images.append(TiffImage(image.name, shape, image.mpp, True, False, error=error))
            else:
                images.append(self._build_image(image, pages))
        return images

    def _build_image(self, image: ome.OmeImage, pages: list[Any]) -> TiffImage:
        page = pages[0]
        # libvips may write the levels as pages that the metadata does not mention.
        other_pages = list(page.parent.pages) if len(self._images) == len(pages) == 1 else []
        levels = tiff_images.build_pyramid(
            pages, ([other] for other in other_pages if other.is_reduced and other.is_tiled)
        )
        # A tool that resizes an image may copy its description unchanged.
        matches_metadata = get_page_shape(page) == (image.get_size("Y"), image.get_size("X"))
        mpp = (image.mpp if matches_metadata else None) or tiff_images.read_tagged_mpp(page)
        return TiffImage(
            image.name,
            get_page_shape(page),
            mpp,
            tiled=page.is_tiled,
            pyramidal=len(levels) > 1,
            levels=levels,
            channel_labels=[*image.channel_labels, list(map(get_palette_color, pages))],
            bits=image.bits,
        )

    def _find_channel_pages(self, image: ome.OmeImage, next_page_index: int) -> list[Any]:
        """Return one page per channel. Without TiffData, the pages start at `next_page_index`."""
        channel_count = image.get_size("C")
        locations: dict[int, tuple[str, int]] = {}
        for tiff_data in image.pixels.iterfind("{*}TiffData"):
            url = self._resolve_link(tiff_data.find("{*}UUID"))
            first_index = int(tiff_data.get("IFD", 0))
            # PlaneCount defaults to 1 if IFD is present, and otherwise to all planes.
            default_count = 1 if "IFD" in tiff_data.attrib else channel_count
            plane_count = int(
                tiff_data.get("PlaneCount", tiff_data.get("NumPlanes", default_count))
            )
            for i in range(min(plane_count or channel_count, channel_count)):
                locations[int(tiff_data.get("FirstC", 0)) + i] = url, first_index + i
        locations = locations or {i: (self._url, next_page_index + i) for i in range(channel_count)}
        first_page = self._open_page(locations, 0)
        plane_count = max(channel_count // first_page.samplesperpixel, 1)
        if plane_count > 1 and first_page.samplesperpixel > 1:
            raise SlideError(f"it has {channel_count} channels; use one brightfield image in RGB")
        return [
            first_page,
            *(self._open_page(locations, channel) for channel in range(1, plane_count)),
        ]

    def _open_page(self, locations: dict[int, tuple[str, int]], channel: int) -> Any:
        try:
            url, page_index = locations[channel]
            return self._open_tiff(url).pages[page_index]
        except FileNotFoundError:
            raise _make_missing_file_error(url) from None
        except LookupError:
            raise SlideError(
                f"it lacks the page of channel {channel + 1}; copy or export it again"
            ) from None


def _make_missing_file_error(url: str) -> SlideError:
    return SlideError(
        f"it is an OME-TIFF in several files, and {storage.get_file_name(url)} is missing; "
        "put them all in one directory, with their original names"
    )
