"""Run an analysis: register its slides, process the pending ones, and rebuild the cohort files."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

from wsi import storage
from wsi.declarations import Analysis
from wsi.errors import UsageError, WsiError
from wsi.io import cohort
from wsi.io.cohort import SlideInput
from wsi.pipeline import cohort_files, data_files, slide_inputs
from wsi.pipeline.dry_run import build_dry_run_table
from wsi.pipeline.job import Job
from wsi.pipeline.options import RunOptions, parse_keywords
from wsi.pipeline.resume import ResumePlanner
from wsi.pipeline.shards import Shard
from wsi.pipeline.slide_execution import is_store_reachable, run_slides
from wsi.pipeline.sources.region_option import RegionOption
from wsi.pipeline.sources.region_sources import has_sources
from wsi.pipeline.sources.slide_matching import match_registered_slides
from wsi.pipeline.workload import PendingSlide
from wsi.results.reader import Results
from wsi.study import input_copies, migration, recipes, slide_registry
from wsi.study.state import Study
from wsi.study.store import COLLECTION_NAMES, Store
from wsi.types import Inputs, Location


def analyse(analysis: Analysis, inputs: Inputs, out: Location, keywords: Mapping[str, Any]) -> Any:
    """Run a declared analysis on slides.

    Parameters
    ----------
    analysis : Analysis
        The declaration of the analysis.
    inputs : path, URL, DataFrame or list
        Slides, directories or manifests.
    out : path or URL
        The output directory of the study.
    keywords : dict
        The options and parameters of `analysis`, by name.

    Returns
    -------
    Results
        With ``dry_run=True`` a DataFrame instead, and with ``compute=False`` a Dask object.

    Examples
    --------
    >>> from wsi.analyses.nuclei.declaration import ANALYSIS
    >>> results = analyse(ANALYSIS, "slides", "results", {"min_area_um2": 10})  # doctest: +SKIP
    """
    options, parameters = parse_keywords(keywords, analysis.options, analysis.parameters)
    return run_job(resolve_name(analysis.job)(analysis, options, parameters), inputs, out, options)


def run_job(job: Job, inputs: Inputs, out: Location, options: Any) -> Any:
    """Resolve `inputs` and `out`, and run `job`. The return value is that of `analyse`."""
    store = Store(storage.resolve_location(out))
    with storage.use_storage_options(
        slide_inputs.merge_storage_options(inputs, options.storage_options)
    ):
        if not options.dry_run:
            cohort_files.check_output_directory(store)
        with slide_inputs.open_input_directory(store, is_dry_run=options.dry_run) as directory:
            files = slide_inputs.list_input_files(inputs, directory)
            shard = Shard.join_call(store, job, files, options)
            study = shard.load_study(store, files)
            urls = {file.url for file in files} - shard.skipped_urls
            unchanged_urls = slide_registry.find_unchanged_files(study, urls)
            entries = cohort.expand_scenes(files, unchanged_urls | shard.skipped_urls)
            region_option = RegionOption(getattr(options, "roi", None), directory)
            entries = slide_inputs.apply_options(entries, options, region_option)
            entries = job.prepare_entries(entries)
            return launch_job(job, entries, study, options, shard, unchanged_urls, region_option)


def launch_job(
    job: Job,
    entries: Sequence[SlideInput],
    study: Study,
    options: RunOptions,
    shard: Shard,
    unchanged_urls: Collection[str] = (),
    region_option: RegionOption | None = None,
) -> Any:
    """Register `entries` in `study`, and run `job` on those of `shard` that lack a result."""

    def list_dry_run_entries() -> Sequence[SlideInput]:
        own_entries = shard.select_entries(entries)
        if not has_sources(study, own_entries):
            return own_entries
        own_entries = match_registered_slides(study, own_entries)
        return job.attach_sources(study, own_entries, region_option, entries)

    def queue_slides(study: Study) -> _Run:
        registered_entries, read_errors = slide_registry.register_slides(
            study, entries, shard.own_urls, unchanged_urls
        )
        planner = ResumePlanner(study, job, options, read_errors)
        if shard.is_leader:
            planner.queue_new_slides(e for e in registered_entries if e.url in shard.other_urls)
            shard.complete_registration(study.store, entries)
        own_entries = shard.select_entries(registered_entries)
        own_entries = job.attach_sources(study, own_entries, region_option, entries)
        pending_slides = planner.queue_pending_slides(own_entries)
        return _Run(job, shard, entries, pending_slides, [entry.name for entry in own_entries])

    return _launch_run(job, entries, study, options, list_dry_run_entries, queue_slides)


def launch_on_study(
    job: Job, entries: Sequence[SlideInput], study: Study, options: RunOptions
) -> Any:
    """Run `job` on `entries`, which are slides of `study` already, and have their `sources`."""
    entries = entries[options.shard_slice]

    def queue_slides(study: Study) -> _Run:
        pending_slides = ResumePlanner(study, job, options).queue_pending_slides(entries)
        shard = Shard(frozenset(entry.url for entry in entries))
        return _Run(job, shard, entries, pending_slides, [entry.name for entry in entries])

    return _launch_run(job, entries, study, options, lambda: entries, queue_slides)


def _launch_run(
    job: Job,
    entries: Sequence[SlideInput],
    study: Study,
    options: RunOptions,
    list_dry_run_entries: Callable[[], Sequence[SlideInput]],
    queue_slides: Callable[[Study], _Run],
) -> Any:
    """Validate the call, and then describe, execute or defer its run, as `options` request."""
    conflict = _find_conflict(job, study, options)
    _check_group_columns(options.group, entries, study)
    if options.dry_run:
        return build_dry_run_table(job, list_dry_run_entries(), conflict)
    if conflict:
        raise UsageError(conflict)
    study = _prepare_study(job, study, options)
    run = queue_slides(study)
    return run.execute(study, options) if options.compute else _defer_run(run, study, options)


def _find_conflict(job: Job, study: Study, options: RunOptions) -> str | None:
    """Complete the recipe of `job`, and return why it conflicts with that of `study`, or None."""
    name = job.analysis.name
    stored_recipe = study.recipes[name].recipe if name in study.recipes else {}
    job.adopt_class_names(stored_recipe)
    changed_paths = data_files.update_recipe(job, study.store, stored_recipe, options.overwrite)
    conflict = (
        None if options.overwrite else recipes.find_recipe_conflict(study, name, job.recipe_record)
    )
    if conflict and changed_paths:
        return f"{changed_paths[0]}, which your code reads, has changed: {conflict}"
    return conflict


def _defer_run(run: _Run, study: Study, options: RunOptions) -> Any:
    """Return a Dask object that executes `run` when it is computed."""
    import dask

    name, store = run.job.analysis.name, study.store
    address = options.client and options.client.scheduler.address
    deferred_options = options.model_copy(
        update={
            "client": None,
            "scheduler": address or options.scheduler,
            "storage_options": storage.get_storage_options(),
        }
    )
    # The snapshot's documents would make the task as large as the study.
    execute = partial(run.execute, Study(store, {}, {}, {}, {}, is_excluded=study.is_excluded))
    key = storage.compute_digest(repr([item.record for item in run.pending_slides]) + store.url)
    task = dask.delayed(partial(_execute_deferred, execute, deferred_options), name=name)
    return task(dask_key_name=f"{name}-{key}")


def _prepare_study(job: Job, study: Study, options: RunOptions) -> Study:
    """Store the settings of a validated call in `study`, and return it in the current format."""
    store, name = study.store, job.analysis.name
    if migration.needs_migration(store):
        migration.migrate_study(store, cohort_files.render_cohort_files)
        study = migration.load_study(store)
    for directory in (store.url, *map(store.get_state_url, ("index", *COLLECTION_NAMES))):
        storage.remove_stale_files(directory)
    recipes.store_recipe(store, name, job.recipe_record)
    study.recipes[name] = job.recipe_record
    if options.group:
        cohort_files.save_group_columns(store, options.group)
    if job.analysis.job:
        input_copies.copy_models(store, job.model_files)
    if options.shard and not study.is_excluded:
        # The other shards start long before this one updates the index at its end.
        study.write_index()
    return study


def _check_group_columns(names: Sequence[str], entries: Sequence[SlideInput], study: Study) -> None:
    """Raise `UsageError` if one of `names` is not a manifest column.

    The check is skipped with TMA maps, whose columns are read only when their slides run.
    """
    if not names or any(entry.tma_map for entry in entries):
        return
    columns = {name for entry in entries for name in entry.metadata}
    columns |= {name for slide in study.registry.values() for name in slide.metadata}
    for name in names:
        if name.casefold() not in map(str.casefold, columns):
            raise UsageError(
                f"--group {name}: no manifest has that column; there are "
                f"{', '.join(sorted(columns)) or 'no metadata columns'}"
            )


def _execute_deferred(execute: Callable[[RunOptions], Results], options: RunOptions) -> Results:
    """Call `execute` from a Dask task; on a worker, use that worker's cluster."""
    from distributed import get_worker, worker_client

    with storage.use_storage_options(options.storage_options):
        try:
            get_worker()
        except ValueError:
            return execute(options)
        with worker_client() as client:
            return execute(options.model_copy(update={"client": client}))


@dataclass(frozen=True)
class _Run:
    """The work that remains of a call after its slides are registered and queued."""

    job: Job
    shard: Shard
    entries: Sequence[SlideInput]
    """The inputs of all shards."""
    pending_slides: list[PendingSlide]
    slide_names: list[str]
    """The slides of this shard, including those that were done already."""

    def execute(self, study: Study, options: RunOptions) -> Results:
        """Process the pending slides, then rewrite the cohort files, even after an error."""
        try:
            if self.pending_slides:
                run_slides(self.job, study.store, self.pending_slides, options)
        except (WsiError, KeyboardInterrupt) as error:
            if is_store_reachable(study.store, error):
                with suppress(WsiError):
                    self._refresh_results(study, options)
            raise
        results = self._refresh_results(study, options)
        records = {r.slide: r for r in results.records if r.analysis == self.job.analysis.name}
        results.attempted = [records[name] for name in self.slide_names if name in records]
        return results

    def _refresh_results(self, study: Study, options: RunOptions) -> Results:
        """Update the cohort files, unless a shard that finishes later will do so."""
        store, shard = study.store, self.shard
        if not shard.is_leader:
            if shard.has_unfinished_peers(study, self.job.analysis.name):
                return Results(migration.load_study(store, study.collections, study.is_excluded))
            study = migration.load_study(store)
            if shard.election and shard.election.is_registration_pending():
                self._register_all_shards(study, options)
        inputs = {url for e in self.entries for url in (*e.manifests, *e.auxiliary_files.values())}
        return cohort_files.update_cohort_files(
            store, report=not options.no_report, inputs=inputs, previous=study
        )

    def _register_all_shards(self, study: Study, options: RunOptions) -> None:
        """Do the leader's registration, without which the tables would omit unstarted slides."""
        entries = cohort.expand_scenes(self.entries, self.shard.own_urls)
        entries, _ = slide_registry.register_slides(study, entries, own_urls=())
        ResumePlanner(study, self.job, options).queue_new_slides(entries)
        self.shard.complete_registration(study.store, entries)
