"""`wsi parameters`: the parameters that each command accepts through ``--set``."""

import json
from collections.abc import Iterator
from typing import get_args

from wsi import registry
from wsi.errors import UsageError
from wsi.nuclei.parameters import STAIN_DEFAULTS
from wsi.parameters import Parameters
from wsi.training.stages import STAGES, import_trainer


def list_commands() -> list[str]:
    """Return the commands that have parameters, such as "mvd" and "train grade"."""
    return [*registry.get_commands(), *(f"train {stage}" for stage in STAGES)]


def get_command_models(command: str) -> tuple[type[Parameters], type[Parameters]]:
    """Return the options model and the parameters model of `command`."""
    if command not in list_commands():
        raise UsageError(f"{command!r} has no parameters; choose from {', '.join(list_commands())}")
    if analysis := registry.get_commands().get(command):
        return analysis.options, analysis.parameters
    module = import_trainer(command.removeprefix("train "))
    return module.Options, module.Settings


def describe_parameters(command: str) -> Iterator[tuple[str, str, str]]:
    """Yield the name, JSON default and description of each parameter of `command`."""
    for name, field in get_command_models(command)[1].model_fields.items():
        default = round(field.default, 4) if isinstance(field.default, float) else field.default
        choices = [choice for choice in get_args(field.annotation) if isinstance(choice, str)]
        notes = (f" One of {', '.join(choices)}." if choices else "") + (
            f" With stain evidence: {STAIN_DEFAULTS[name]}." if name in STAIN_DEFAULTS else ""
        )
        yield name, json.dumps(default), f"{field.description}{notes}"
