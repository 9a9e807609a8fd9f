"""Compressed tiles of a remote slide that were fetched before the read that needs them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

type Segments = dict[tuple[str, int, int], bytes]
"""The bytes of tiles or strips, by URL, offset and length."""

_segments: ContextVar[Segments] = ContextVar("prefetched_segments")


@contextmanager
def use_segments(segments: Segments) -> Iterator[None]:
    """Let the reads within the context take `segments` instead of requesting them."""
    token = _segments.set(segments)
    try:
        yield
    finally:
        _segments.reset(token)


def get_segments() -> Mapping[tuple[str, int, int], bytes]:
    """Return the segments of the enclosing `use_segments`, if there is one."""
    return _segments.get({})
