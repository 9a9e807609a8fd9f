"""Training of a compartment classifier from polygons on a few slides."""
