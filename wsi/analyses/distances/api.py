"""The public function `wsi.measure_distances`."""

import logging
import re
from dataclasses import replace
from typing import Any

from wsi import storage
from wsi.analyses.distances import declaration
from wsi.analyses.distances.declaration import ANALYSIS, DistanceOptions, DistanceParameters
from wsi.analyses.distances.job import DistanceJob
from wsi.errors import UsageError
from wsi.io.cohort import SlideInput
from wsi.io.sources import RESULT_PREFIX
from wsi.parameters import collect_fields, expand_keywords
from wsi.pipeline.launch import launch_on_study
from wsi.pipeline.options import parse_keywords
from wsi.pipeline.sources.resolution import SourceResolver
from wsi.results.reader import Results, open_results
from wsi.study.slide_names import SlideLookup
from wsi.types import Location

_MAX_LABEL_LENGTH = 60
_log = logging.getLogger("wsi")


@expand_keywords(collect_fields(ANALYSIS.options, ANALYSIS.parameters))
def measure_distances(
    out: Location, from_: str | None = None, to: str | None = None, **options: Any
) -> Results:
    """Measure each object's signed distance to the nearest object or region of another result.

    Parameters
    ----------
    out : path or URL
        The output directory that has both results. Finished distances in it are reused.
    from_ : str, optional
        The result whose objects are measured. The default is "nuclei".
    to : str, optional
        The result whose objects or regions are the targets, on the same slide or on a registered
        section. The default is "vessels".

    Returns
    -------
    Results
        With `dry_run`, a DataFrame of each slide's problems. With ``compute=False``, a Dask
        object whose value is the results.

    Examples
    --------
    >>> _ = wsi.segment_nuclei("slides", "results")
    >>> results = wsi.measure_distances("results", from_="nuclei", to="nuclei")
    >>> distances = results["a"].table("distances_nuclei_to_nuclei")["distance_um"]
    """
    names = {"from_": from_ or options.pop("from", None), "to": to}
    keywords = options | {key: n and str(n).removeprefix(RESULT_PREFIX) for key, n in names.items()}
    run_options, parameters = parse_keywords(keywords, DistanceOptions, DistanceParameters)
    label = run_options.name or _format_label(parameters)
    analysis = declaration.build_variant(declaration.NAME_PREFIX + label)
    assert analysis is not None
    job = DistanceJob(analysis, run_options, parameters)
    with storage.use_storage_options(run_options.storage_options):
        results = open_results(out)
        return launch_on_study(
            job, _list_entries(job, results, run_options), results.study, run_options
        )


def _format_label(parameters: DistanceParameters) -> str:
    """Return a label such as ``nuclei_to_compartments_tumor``."""
    from_classes, to_classes = (
        sorted(map(str.casefold, names)) for names in (parameters.from_class, parameters.to_class)
    )
    label = "_".join([parameters.from_, *from_classes, "to", parameters.to, *to_classes])
    label = re.sub(r"[^\w-]+", "_", label.replace("+", "pos"))
    if len(label) > _MAX_LABEL_LENGTH:
        raise UsageError(f"the label {label} exceeds {_MAX_LABEL_LENGTH} characters; set name")
    return label


def _list_entries(job: DistanceJob, results: Results, options: DistanceOptions) -> list[SlideInput]:
    """Return the slides that `options` name, or else those that have both results."""
    resolver, lookup = SourceResolver(results, job.analysis.name), SlideLookup(results.study)
    if options.slides:
        names = dict.fromkeys(name for text in options.slides for name in lookup.find_names(text))
        return job.attach_sources(results.study, [_create_entry(results, name) for name in names])
    analysis = resolver.find_analysis(job.p.from_)[0]
    names = dict.fromkeys(record.slide for record in results.records if record.analysis == analysis)
    sources = {name: job.find_sources(resolver, name) for name in names}
    entries = [
        replace(_create_entry(results, n), sources=s) for n, s in sources.items() if "to" in s
    ]
    if not entries:
        raise UsageError(
            f"no slide of {results.store.url} has {job.p.from_}"
            + f" and, itself or on a registered section, {job.p.to}" * bool(names)
            + f"; its results are {', '.join(sorted(results.study.recipes))}"
        )
    if skipped_count := len(names) - len(entries):
        _log.warning(
            "%d slides have %s but no %s, and are skipped", skipped_count, job.p.from_, job.p.to
        )
    return entries


def _create_entry(results: Results, name: str) -> SlideInput:
    if name not in results.slides:
        raise UsageError(f"{name} is no longer in the study")
    slide = results[name]
    default_mpps = (
        r.inputs.get("mpp") for r in slide.records if r.measures.get("mpp_source") == "option"
    )
    return SlideInput(
        storage.resolve_location(slide.find_source_url()),
        name=name,
        mpp=slide.slide_record.mpp,
        default_mpp=next(default_mpps, None),
        scene=slide.slide_record.scene,
    )
