"""Parser for the OME-XML of an OME-TIFF or OME-Zarr."""

from xml.etree.ElementTree import Element

from wsi.errors import SlideError
from wsi.slides.readers import metadata, scenes
from wsi.slides.readers.levels import Pair


class OmeImage:
    """The metadata in one Image element."""

    def __init__(self, image: Element) -> None:
        pixels = image.find("{*}Pixels")
        if pixels is None:
            raise SlideError("its OME metadata has an image without pixels; export it again")
        self.name, self.pixels = image.get("Name", ""), pixels

    def get_size(self, axis: str) -> int:
        """Return the length of `axis`, one of X, Y, Z, C and T."""
        return int(self.pixels.get(f"Size{axis}", 1))

    @property
    def bits(self) -> int | None:
        return int(self.pixels.get("SignificantBits", 0)) or None

    @property
    def mpp(self) -> Pair | None:
        y, x = (self._parse_length_um(f"PhysicalSize{axis}") for axis in "YX")
        return (y, x) if x and y else None

    def _parse_length_um(self, field: str) -> float:
        unit = metadata.UM_PER_UNIT.get(self.pixels.get(f"{field}Unit", "µm"), 0)
        return next(iter(metadata.parse_numbers(self.pixels.get(field))), 0) * unit

    @property
    def channel_labels(self) -> list[list[str]]:
        channels = self.pixels.findall("{*}Channel")
        # Color is RGBA packed into one signed integer.
        colors = [f"{int(channel.get('Color', -1)) % 2**32 >> 8:06x}" for channel in channels]
        return [[channel.get("Name", "") for channel in channels], colors]

    @property
    def error(self) -> SlideError | None:
        if self.get_size("Z") > 1:
            return scenes.make_multiple_planes_error(self.get_size("Z"))
        if self.get_size("T") > 1:
            return scenes.make_multiple_planes_error(self.get_size("T"), "time points")
        return None


def parse_images(root: Element) -> list[OmeImage]:
    return [OmeImage(image) for image in root.iterfind("{*}Image")]
