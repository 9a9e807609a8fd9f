"""Nucleus segmentation of in-memory arrays with the adaptive active contour model (AdACM)."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wsi.signatures import segment
else:
    import lazy_loader

    __getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"image": ["segment"]})

__all__ = ["segment"]
