"""Readers of manifests, tables and annotations, and writers of Parquet, Zarr, GeoJSON and CSV."""
