"""`wsi forget`: remove slides from a study."""

import logging
import os
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from wsi import storage
from wsi.pipeline import cohort_files
from wsi.results.reader import open_results
from wsi.study import commit, migration
from wsi.study.slide_names import SlideLookup
from wsi.study.state import Study
from wsi.types import Location

_log = logging.getLogger("wsi")


def forget(
    out: Location,
    slides: Location | Sequence[Location],
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Remove slides from a study and its tables, and delete their results.

    The slide files are not deleted, nor is any result file that you created or modified.

    Parameters
    ----------
    out : path or URL
        The output directory of the study.
    slides : str or list of str
        Names as in summary.csv, or the slides' paths.
    storage_options : dict, optional
        fsspec's options for object stores.

    Returns
    -------
    list of str
        The names of the slides that were removed.

    Examples
    --------
    >>> results = wsi.segment_nuclei("slides", "results")
    >>> wsi.forget("results", "a")
    ['a']
    """
    with storage.use_storage_options(storage_options):
        study = open_results(out).study
        requested_slides = [slides] if isinstance(slides, str | os.PathLike) else slides
        matches = map(SlideLookup(study).find_names, requested_slides)
        names = list(dict.fromkeys(chain.from_iterable(matches)))
        migration.migrate_study(study.store, cohort_files.render_cohort_files)
        study = Study.load(study.store, study.collections)
        for name in names:
            for url in commit.remove_slide(study, name):
                _log.warning("%s was not deleted: it was created or modified outside wsi", url)
        cohort_files.update_cohort_files(study.store, report=False, previous=study)
    return names
