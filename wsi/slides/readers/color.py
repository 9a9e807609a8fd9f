"""Conversion of stored samples to 8-bit sRGB."""

import io
from collections.abc import Callable, Sequence
from functools import lru_cache

import cv2
import numpy as np

from wsi.errors import SlideError
from wsi.types import Array

GLASS = 255
_PRIMARIES = {
    **dict.fromkeys(["r", "red", "ff0000"], 0),
    **dict.fromkeys(["g", "green", "00ff00"], 1),
    **dict.fromkeys(["b", "blue", "0000ff"], 2),
}
# Profiles labeled sRGB differ from each other by up to this many gray levels.
_SRGB_TOLERANCE = 2


def check_sample_type(dtype: np.dtype[np.generic] | None) -> None:
    """Raise SlideError unless `dtype` is an unsigned integer of at most 16 bits."""
    if dtype is None or dtype.kind != "u" or dtype.itemsize > 2:
        raise SlideError(f"its pixels are {dtype or 'of mixed types'}; save it as 8- or 16-bit RGB")


def infer_bit_depth(max_value: int) -> int | None:
    """Return the bit depth whose maximum is `max_value`, such as 12 for 4095.

    Return None for any other value, which may be only the maximum of the image.
    """
    bits = max_value.bit_length()
    return bits if bits >= 8 and max_value == 2**bits - 1 else None


def to_uint8(samples: Array, bits: int | None = None) -> Array:
    """Scale `samples` to uint8. `bits` is the number of significant bits; by default, all."""
    check_sample_type(samples.dtype)
    bits = bits or 8 * samples.itemsize
    if bits == 8 and samples.dtype == np.uint8:
        return samples
    if bits < 8 * samples.itemsize and samples.max() >= 2**bits:
        raise SlideError(
            f"it declares {bits} significant bits but holds larger values; correct its metadata"
        )
    scaled: Array = np.rint(samples * np.float32(255 / (2**bits - 1))).astype(np.uint8)
    return scaled


def to_rgb(pixels: Array, bits: int | None = None, *, premultiplied: bool = False) -> Array:
    """Convert grayscale or color `pixels` to uint8 RGB, compositing any alpha channel on white."""
    pixels = np.atleast_3d(to_uint8(pixels, bits))
    channel_count = pixels.shape[2]
    rgb = pixels[..., :3] if channel_count >= 3 else pixels[..., :1].repeat(3, 2)
    if channel_count in (2, 4) and pixels[..., -1].min() < 255:
        opacity = pixels[..., -1:] / np.float32(255)
        blended = (rgb if premultiplied else rgb * opacity) + GLASS * (1 - opacity)
        rgb = np.rint(blended).clip(0, 255).astype(np.uint8)
    return rgb


def find_rgb_channels(channel_count: int, *labels: Sequence[str]) -> list[int]:
    """Return the indices of the red, green and blue channels.

    The first of `labels` that names all three, as words or hex colors, determines the order.
    """
    if channel_count == 2 or channel_count > 4:
        raise SlideError(
            f"it has {channel_count} channels, like fluorescence; use a brightfield image in RGB"
        )
    for names in labels:
        primaries = [_PRIMARIES.get(name.strip().lower()) for name in names[:channel_count]]
        if all(primaries.count(primary) == 1 for primary in range(3)):
            return [primaries.index(primary) for primary in range(3)]
    return list(range(min(channel_count, 3)))


def from_ycbcr(samples: Array, weights: Sequence[float], ranges: Sequence[float]) -> Array:
    """Convert YCbCr `samples` to RGB according to TIFF 6.0, section 21.

    `weights` are the luma coefficients of R, G and B; `ranges` is the ReferenceBlackWhite tag.
    """
    red, green, blue = weights
    black, white = np.reshape(ranges, (3, 2)).T
    to_red, to_blue = 2 - 2 * red, 2 - 2 * blue
    mixing = [[1, 0, to_red], [1, -blue * to_blue / green, -red * to_red / green], [1, to_blue, 0]]
    matrix = np.array(mixing) * (255, 127, 127) / (white - black)
    rgb: Array = cv2.transform(np.ascontiguousarray(samples), np.c_[matrix, -matrix @ black])
    return rgb


# The slides of one scanner share their profile, which may take megabytes.
@lru_cache(maxsize=8)
def make_srgb_converter(profile: bytes | None) -> Callable[[Array], Array]:
    """Return a function that converts RGB pixels from the ICC `profile` to sRGB.

    For an sRGB profile, or none, the function returns its input.
    """
    # Bytes 16 to 20 of an ICC profile contain its color space signature.
    if not profile or profile[16:20] != b"RGB ":
        return _return_unchanged
    convert_pixels = _ProfileConverter(profile)
    test_colors = np.mgrid[:256:51, :256:51, :256:51].reshape(3, 1, -1).T.astype(np.uint8)
    max_difference = abs(convert_pixels(test_colors) - test_colors.astype(int)).max()
    return convert_pixels if max_difference > _SRGB_TOLERANCE else _return_unchanged


class _ProfileConverter:
    """The conversion from an ICC profile to sRGB. It is pickled as that profile."""

    def __init__(self, profile: bytes) -> None:
        from PIL import ImageCms

        self._profile = profile
        try:
            self._transform = ImageCms.buildTransform(
                ImageCms.getOpenProfile(io.BytesIO(profile)),
                ImageCms.createProfile("sRGB"),
                "RGB",
                "RGB",
            )
        except ImageCms.PyCMSError:
            raise SlideError("its ICC color profile is corrupt; copy or export it again") from None

    def __call__(self, rgb: Array) -> Array:
        from PIL import Image

        return np.array(self._transform.apply(Image.fromarray(rgb)))

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return make_srgb_converter, (self._profile,)


def _return_unchanged(rgb: Array) -> Array:
    return rgb
