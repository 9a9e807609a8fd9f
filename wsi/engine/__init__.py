"""A resumable plan, map and reduce loop on Dask, independent of pathology."""
