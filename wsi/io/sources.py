"""Inputs of an analysis that come from the study: other results, and serial sections."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from wsi.declarations import Classes
    from wsi.io.cohort import SlideInput
    from wsi.types import Json

RESULT_PREFIX = "result:"
"""Names a result of the slide or, if the slide has none, of its reference."""
REFERENCE_PREFIX = "reference:"
"""Names a result of the slide's reference. Without a name, it is the regions drawn there."""


def is_source_name(value: object) -> bool:
    """Return whether the value of `roi` is a name such as ``result:compartments``, not a path."""
    return isinstance(value, str) and value.startswith((RESULT_PREFIX, REFERENCE_PREFIX))


class TransformFile(NamedTuple):
    """A stored registration, and the direction in which to apply it."""

    url: str
    is_inverse: bool
    """Whether it maps from the reference to the section."""


@dataclass(frozen=True)
class Source:
    """The shapes that an analysis takes from the study for one slide, or why it has none."""

    name: str = ""
    """The name of the table or map."""
    url: str | None = field(default=None, repr=False)
    """The URL of the table or map; None for the regions that were drawn on `reference`."""
    classes: Classes | None = None
    reference: SlideInput | None = None
    """For drawn regions, the slide with its region file and edits."""
    transforms: tuple[TransformFile, ...] = ()
    """Applied in order, these map the shapes to the slide."""
    extent_url: str | None = field(default=None, repr=False)
    """The URL of the regions to which the source's analysis was restricted, if any."""
    specimens: tuple[Json, ...] = ()
    """The identity and status of each region or TMA core of the source's result."""
    cores: dict[str, Json] = field(default_factory=dict, repr=False)
    dependencies: dict[str, str] = field(default_factory=dict)
    """The entries that the source adds to `Record.uses`."""
    review_reason: str | None = None
    """The reason why results that use the source need review."""
    problem: str | None = None
    """The reason why the source is unusable."""

    @property
    def is_map(self) -> bool:
        return (self.url or "").endswith(".zarr")
