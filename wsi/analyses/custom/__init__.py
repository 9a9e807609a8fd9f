"""`map_tiles`, which runs a user's function on tiles with overlap, resume and Dask."""
