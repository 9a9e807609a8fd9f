"""The stages that can be trained."""

from importlib import import_module
from typing import Any, get_args

from wsi.errors import UsageError
from wsi.models import Stage

STAGES: tuple[Stage, ...] = get_args(Stage)
_MODULES = {
    "nuclei": "wsi.training.nuclei.stage",
    "vessels": "wsi.training.vessels.network",
    "colors": "wsi.training.vessels.colors",
    "angiogenesis": "wsi.training.vessels.angiogenesis",
    "grade": "wsi.training.grade.stage",
    "compartments": "wsi.training.compartments.stage",
    "encoder": "wsi.training.encoder.stage",
    "stains": "wsi.training.stains",
}


def import_trainer(stage: str) -> Any:
    """Import the module that trains `stage`. It defines `Options`, `Settings` and `fit`."""
    if stage not in STAGES:
        raise UsageError(f"cannot train {stage!r}; choose from {', '.join(STAGES)}")
    return import_module(_MODULES[stage])
