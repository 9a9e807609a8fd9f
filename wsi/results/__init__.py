"""Read and export a study. The code that modifies a study is in `wsi.pipeline`."""

THUMBNAIL_FILE_NAME = "thumbnail.jpg"
