"""Static HTML reports and their figures."""

from wsi.results import THUMBNAIL_FILE_NAME as THUMBNAIL_FILE_NAME

PAGE_FILE_TEMPLATES = ("{}.html", THUMBNAIL_FILE_NAME)
"""The file names of a slide's report page, as templates for the analysis name."""
