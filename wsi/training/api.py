"""The public function `wsi.train`."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from wsi import storage
from wsi.errors import UsageError
from wsi.models import Model, Stage
from wsi.models.cards import format_card
from wsi.parameters import collect_fields, expand_keywords
from wsi.pipeline.options import parse_keywords
from wsi.training.regression_check import describe_regression
from wsi.training.stages import STAGES, import_trainer
from wsi.types import Location

_MODELS = [
    model
    for stage in STAGES
    for model in (import_trainer(stage).Options, import_trainer(stage).Settings)
]
_log = logging.getLogger("wsi")


@expand_keywords(
    collect_fields(*_MODELS, exclude=("dry_run", "shard", "compute", "no_report", "group"))
)
def train(
    stage: Stage, labels: Location | Sequence[Location], out: Location, **options: Any
) -> Model:
    """Train a model for one stage on your own labels.

    Each stage takes its own keywords; ``wsi parameters train STAGE`` lists their defaults.

    Parameters
    ----------
    stage : str
        "compartments", "nuclei", "vessels", "colors", "angiogenesis", "grade", "encoder" or
        "stains".
    labels : path or list of paths
        Tables, directories or reviewed results, as docs/training.md describes for each stage.
    out : path or URL
        The model file. Its card is written beside it, as ``.md``.

    Returns
    -------
    Model
        The trained model.

    Examples
    --------
    >>> model = wsi.train("colors", "labels.csv", "ours.model")  # doctest: +SKIP
    >>> results = wsi.measure_mvd("cd31.tif", "results", model="ours.model")  # doctest: +SKIP
    """
    module = import_trainer(stage)
    run_options, settings = parse_keywords(options, module.Options, module.Settings)
    if run_options.dry_run or run_options.shard:
        raise UsageError("training does not support --dry-run or --shard")
    url = storage.resolve_location(out)
    sources = [labels] if isinstance(labels, str | os.PathLike) else labels
    with storage.use_storage_options(run_options.storage_options):
        if storage.path_exists(url) and not (
            run_options.overwrite and storage.get_file_info(url)["type"] == "file"
        ):
            raise UsageError(f"{url} exists; set out to another path, or pass --overwrite")
        content = module.fit(
            [os.fspath(source) for source in sources], url, run_options, settings
        ).to_bytes()
        model = Model.from_bytes(content)
        storage.write_file(url, content)
        storage.write_file(f"{url}.md", format_card(model.card))
    if warning := describe_regression(model.card):
        _log.warning("%s", warning)
    return model
