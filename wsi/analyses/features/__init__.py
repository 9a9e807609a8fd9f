"""`wsi features`: the shape, graph and texture features of grading, for any organ."""
