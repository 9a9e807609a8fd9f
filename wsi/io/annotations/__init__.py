"""Annotation formats, class names, and the selection of regions."""
