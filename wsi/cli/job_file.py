"""Job files: a command and its options, in TOML."""

import difflib
import inspect
import keyword
import os
import re
import tomllib
from annotationlib import Format
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pydantic import Field

import wsi
from wsi import registry, storage
from wsi.declarations import Analysis
from wsi.errors import UsageError
from wsi.io.sources import is_source_name
from wsi.models import NAMED_MODELS, Model, Stage
from wsi.parameters import Parameters, collect_fields, expand_keywords
from wsi.pipeline.options import Path, Paths, RunOptions
from wsi.pipeline.progress import Status
from wsi.results.reader import Results
from wsi.training.labels import PHANTOMS
from wsi.types import Inputs, Json, Location

OTHER_COMMANDS = ("train", "export", "convert", "status", "forget", "review", "demo")
_PATH_KEYS = (
    *("inputs", "labels", "slide", "out", "roi", "model", "tma_map", "cores", "features"),
    *("encoder", "calibration", "points", "other_stain", "counterstain", "unlabelled", "table"),
    *("dab", "red_chromogen", "organs"),
)
_VARIABLE_PATTERN = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


class JobHeader(Parameters):
    """The keys of a job file that are not options or parameters of its command."""

    command: str = Field(description="The name of an analysis or another command.")
    out: Path = Field(
        description="The output directory or model file. Paths are relative to the job file."
    )
    inputs: Paths = Field((), description="Slides, directories, globs and manifests.")
    stage: Stage | None = Field(None, description="The model type to train.")
    labels: Paths = Field((), description="The training labels.")
    slide: Path | None = Field(None, description="The slide to convert.")
    slides: Paths = Field((), description="The slides to remove.")


class JobFile(NamedTuple):
    """A parsed job file, with its paths resolved."""

    command: str
    keywords: Json

    @property
    def function(self) -> Callable[..., Any]:
        if self.command == "distances":
            return wsi.measure_distances
        if self.command in OTHER_COMMANDS:
            return getattr(wsi, self.command)
        return partial(_run_analysis, registry.get_analysis(self.command))


def _run_analysis(analysis: Analysis, /, inputs: Inputs, out: Location, **options: Any) -> Any:
    from wsi.pipeline.launch import analyse

    return analyse(analysis, inputs, out, options)


def read_job_file(location: Location) -> JobFile:
    """Parse the job file at `location`, and check its keys against the command's signature."""
    url = storage.resolve_location(location)
    try:
        document = tomllib.loads(storage.read_file(url, 2**20).decode("utf-8-sig"))
        settings = document.pop("set", {})
        values = {
            key.casefold().replace("-", "_"): value for key, value in (document | settings).items()
        }
        values = {key + "_" * keyword.iskeyword(key): value for key, value in values.items()}
        values |= {key: _resolve_paths(values[key], url) for key in _PATH_KEYS if key in values}
        header = JobHeader.parse(
            {key: values[key] for key in JobHeader.model_fields if key in values}
            | _find_misspelled_keys(values)
        )
        job = JobFile(
            header.command, {key: value for key, value in values.items() if key != "command"}
        )
        inspect.signature(job.function, annotation_format=Format.STRING).bind(**job.keywords)
    except RecursionError:
        raise UsageError(f"{url}: arrays or tables are nested too deeply") from None
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{url}: {storage.describe_error(error)}") from None
    return job


def _find_misspelled_keys(values: Json) -> Json:
    """Return the items whose keys resemble a missing `JobHeader` key, to report them as typos."""
    missing_keys = [key for key in JobHeader.model_fields if key not in values]
    return {
        key: value
        for key, value in values.items()
        if (
            key not in JobHeader.model_fields
            and difflib.get_close_matches(key, missing_keys, 1, 0.8)
        )
        or key == "output"
    }


def _resolve_paths(value: Any, job_url: str) -> Any:
    """Expand ``${NAME}`` and ``${NAME:-default}`` in `value`, and resolve it against `job_url`."""
    if isinstance(value, list):
        return [_resolve_paths(item, job_url) for item in value]
    if isinstance(value, dict):
        return {key: _resolve_paths(item, job_url) for key, item in value.items()}
    if not isinstance(value, str) or value in (PHANTOMS, *NAMED_MODELS):
        return value
    if value.startswith("hf:") or is_source_name(value):
        return value

    def expand_variable(match: re.Match[str]) -> str:
        if (text := os.environ.get(match[1])) is None and match[2] is None:
            raise ValueError(f"the environment variable {match[1]} is not set")
        if text is None:
            return match[2]
        # A variable may contain part of a URL, so a URL is resolved only after substitution.
        return (
            text if match.start() or not storage.is_local(text) else storage.resolve_location(text)
        )

    return storage.resolve_location(_VARIABLE_PATTERN.sub(expand_variable, value), job_url)


@expand_keywords(collect_fields(RunOptions))
def run(job: Location, **overrides: Any) -> Results | Model | Status | list[str] | str:
    """Run a job file. Each keyword overrides the key of the same name in the file.

    Parameters
    ----------
    job : path or URL
        A TOML file with a command and its options.

    Returns
    -------
    Results, Model, Status, list of str, or str
        The return value of the file's command.

    Examples
    --------
    >>> _ = open("job.toml", "w").write('command = "nuclei"\\ninputs = "slides"\\nout = "results"')
    >>> results = wsi.run("job.toml", workers=2)
    """
    options = RunOptions.parse({"storage_options": overrides.get("storage_options")})
    with storage.use_storage_options(options.storage_options):
        job_file = read_job_file(job)
    if options.storage_options:
        overrides["storage_options"] = options.storage_options
    return job_file.function(**job_file.keywords | overrides)
