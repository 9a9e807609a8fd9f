"""Algorithms for color classes, subimage features, vessels and hot spots, on arrays."""
