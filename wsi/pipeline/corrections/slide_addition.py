"""Registration of slides without an analysis, so that they can be annotated first."""

import logging

from wsi.io import cohort
from wsi.pipeline import cohort_files, slide_inputs
from wsi.study import migration, slide_registry
from wsi.study.store import Store
from wsi.types import Inputs

_log = logging.getLogger("wsi")


def add_slides(store: Store, inputs: Inputs) -> None:
    """Register the slides in `inputs` in the study in `store`, which is created if necessary."""
    cohort_files.check_output_directory(store)
    files = slide_inputs.list_input_files(inputs, store.get_state_url("inputs"))
    entries = cohort.expand_scenes(files)
    migration.migrate_study(store, cohort_files.render_cohort_files)
    _, read_errors = slide_registry.register_slides(
        migration.load_study(store), entries, {entry.url for entry in entries}
    )
    for error in read_errors.values():
        _log.warning("%s", error)
    manifests = {url for entry in entries for url in entry.manifests}
    cohort_files.update_cohort_files(store, report=False, inputs=manifests)
