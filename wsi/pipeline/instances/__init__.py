"""Merging of the objects that tile borders cut.

A view is an object as one tile segmented it, overlap included. Only views that cross the border
of their core, a seam, are passed to this package. Map tasks describe them (`views`). The reduce
step links the views of one object (`matching`), and represents the object either by the views of
one tile or by pieces, which are the views clipped to their cores (`resolution`).
"""
