"""Slide readers, pixel size, resampling, the tissue mask and tiles."""
