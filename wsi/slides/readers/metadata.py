"""Parsers for scanner metadata: text in any encoding, numbers in any locale, and XML."""

import re
from xml.etree import ElementTree

from wsi.errors import SlideError

UM_PER_INCH = 25400.0
UM_PER_UNIT = {
    **dict.fromkeys(["µm", "μm", "um", "micron", "microns", "micrometer", "\\u00B5m"], 1.0),
    **dict.fromkeys(["nm", "nanometer"], 1e-3),
    **dict.fromkeys(["mm", "millimeter"], 1e3),
    **dict.fromkeys(["cm", "centimeter"], 1e4),
    **dict.fromkeys(["m", "meter"], 1e6),
}
_NUMBER = re.compile(r"(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?")
_INVALID_XML_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def decode_text(value: object) -> str:
    """Return a tag `value` as text without control characters, or "" if it is not text."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return _INVALID_XML_CHARACTERS.sub("", value).strip() if isinstance(value, str) else ""


def parse_numbers(text: str | None) -> list[float]:
    """Return the unsigned numbers in `text`, whose decimal separator may be a comma."""
    return [float(number.replace(",", ".")) for number in _NUMBER.findall(text or "")]


def parse_xml(text: str, format_name: str) -> ElementTree.Element:
    """Parse `text` as XML. A syntax error raises a SlideError that names `format_name`."""
    try:
        return ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise SlideError(
            f"its {format_name} metadata is corrupt ({error}); export it again"
        ) from None
