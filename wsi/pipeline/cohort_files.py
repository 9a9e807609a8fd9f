"""Write the cohort tables, plots and report in the root of the output directory."""

import uuid
from collections.abc import Collection, Mapping, Sequence

import pandas as pd

import wsi
from wsi import storage
from wsi.errors import UsageError
from wsi.io import spreadsheets
from wsi.pipeline import slide_files
from wsi.results.reader import Results
from wsi.study import migration
from wsi.study.output_directory import OutputDirectory, get_original_name
from wsi.study.records import Document, StoredFile
from wsi.study.state import Study
from wsi.study.store import Store

_REPORT_FILE_NAME = "report.html"
_STANDALONE_FILE_NAME = "report-standalone.html"
_TOKEN_COLLECTION = "written/writers"
_MAX_ATTEMPTS = 5


class _CohortFileList(Document):
    files: tuple[StoredFile, ...] = ()
    source_key: str | None = None
    """A digest of everything from which `files` were derived."""


class _GroupColumns(Document):
    columns: tuple[str, ...] = ()


def check_output_directory(store: Store) -> None:
    """Raise `UsageError` if `store` is a file, or is no study but has a file with a reserved name.

    A directory that contains the user's own tables is probably a mistyped output path.
    """
    with storage.convert_storage_errors(store.url):
        if storage.path_exists(store.get_state_url()):
            return
        if (
            storage.path_exists(store.url)
            and storage.get_file_info(store.url)["type"] != "directory"
        ):
            raise UsageError(f"{store.url} is a file; the output path must be a directory")
        file_infos = storage.list_directory(store.url)
    if file_infos:
        reserved_names = {
            _REPORT_FILE_NAME,
            *(f"{name}.csv" for name in Results(Study(store, {}, {}, {}, {})).tables),
        }
        if conflicts := reserved_names & file_infos.keys():
            raise UsageError(
                f"{store.url} contains a {min(conflicts)} that wsi did not write; "
                "use another output directory"
            )


def _render_csv_files(tables: Mapping[str, pd.DataFrame]) -> dict[str, str]:
    return {f"{name}.csv": spreadsheets.to_csv(table) for name, table in tables.items()}


def render_cohort_files(study: Study) -> dict[str, str]:
    """Return the CSV text of each cohort table by file name, and "" for the report."""
    return _render_csv_files(Results(study).tables) | {_REPORT_FILE_NAME: ""}


def save_group_columns(store: Store, columns: Sequence[str]) -> None:
    """Save the `columns` that this and later reports group their plots by."""
    store.write_document("written", "groups", _GroupColumns(columns=tuple(columns)))


def _load_group_columns(store: Store) -> tuple[str, ...]:
    return (store.load_document(_GroupColumns, "written", "groups") or _GroupColumns()).columns


def write_standalone_report(results: Results) -> str:
    """Write the report of `results` as one self-contained file, and return its URL."""
    from wsi.report import standalone

    store = results.store
    with storage.convert_storage_errors(store.url):
        page = standalone.render_standalone_report(results, _load_group_columns(store))
    (file,) = _publish_texts(
        OutputDirectory.from_cohort(store), {_STANDALONE_FILE_NAME: page}
    ).values()
    return f"{store.url}/{file.path}"


def _publish_texts(
    directory: OutputDirectory, text_by_name: Mapping[str, str]
) -> dict[str, StoredFile]:
    if not text_by_name:
        return {}
    with storage.create_staging_directory(directory.url) as staging_directory:
        for name, text in text_by_name.items():
            storage.write_file(f"{staging_directory}/{name}", text)
        return directory.publish_files(staging_directory / name for name in text_by_name)


def update_cohort_files(
    store: Store, *, report: bool, inputs: Collection[str] = (), previous: Study | None = None
) -> Results:
    """Update the index and the cohort files, unless they are current.

    The report is written if `report` is true or it already exists. The files in `inputs` are
    never overwritten. The unchanged documents of the snapshot `previous` are not read again.
    """
    page_digests: dict[str, str] = {}
    for attempt in range(_MAX_ATTEMPTS):
        # A concurrent writer may publish a newer state before this one publishes. Each writer
        # leaves a token, and one that finds another's new token checks the files again.
        earlier_tokens = store.get_document_versions(_TOKEN_COLLECTION).keys()
        token = uuid.uuid4().hex
        previous = migration.load_study(store, previous.collections if previous else None)
        previous.write_index()
        results = Results(previous)
        writer = _CohortWriter(results, report, inputs)
        # A plugin's pooling rules can change without any document or version of wsi changing.
        has_plugins = not all(a.job.startswith("wsi.analyses.") for a in results.analyses.values())
        if (has_plugins and attempt == 0) or not writer.reuse_files():
            store.write_document(_TOKEN_COLLECTION, token, Document())
            for name in earlier_tokens:
                store.remove_document(_TOKEN_COLLECTION, name)
            writer.write_files()
        page_digests = slide_files.update_corrected_files(results, page_digests)
        if store.get_document_versions(_TOKEN_COLLECTION).keys() <= {*earlier_tokens, token}:
            break
    return results


class _CohortWriter:
    """Publishes the cohort files of `results`, and sets ``results.paths``."""

    def __init__(self, results: Results, report: bool, inputs: Collection[str]) -> None:
        self._results, store = results, results.store
        self._stored = (
            store.load_document(_CohortFileList, "written", "cohort") or _CohortFileList()
        )
        self._directory = OutputDirectory.from_cohort(store, self._stored.files, inputs)
        with storage.convert_storage_errors(store.url):
            self._has_report = report or storage.path_exists(f"{store.url}/{_REPORT_FILE_NAME}")
        self._group_columns = grouping = _load_group_columns(store)
        sources = [wsi.__version__, results.study.version, *results.analyses]
        self._source_key = storage.compute_digest(repr([sources, self._has_report, grouping]))

    def reuse_files(self) -> bool:
        """Return whether the stored files are current, unmodified and under their own names."""
        files = self._stored.files
        is_current = self._stored.source_key == self._source_key and all(
            file.path == get_original_name(file.path) and self._directory.has_content(file)
            for file in files
        )
        if is_current:
            self._results.paths = {file.path: file.path for file in files}
        return is_current

    def write_files(self) -> None:
        results, store = self._results, self._results.store
        files = _publish_texts(self._directory, _render_csv_files(results.tables))
        if self._has_report:
            from wsi.report import cohort, groups

            table_paths = [file.path for file in files.values()]
            plots = groups.render_group_plots(
                results.tables, results.analyses.values(), self._group_columns
            )
            files |= _publish_texts(self._directory, plots)
            svg_by_path = {files[name].path: svg for name, svg in plots.items()}
            page = cohort.render_index_page(
                results.review, results.tables, table_paths, svg_by_path, self._group_columns
            )
            files |= _publish_texts(self._directory, {_REPORT_FILE_NAME: page})
        results.paths = {name: file.path for name, file in files.items()}
        self._directory.remove_files(
            file.path
            for file in self._stored.files
            if file.path.endswith(".svg") and file.path not in results.paths.values()
        )
        # Like any export, it is deleted when it is outdated: it may show a forgotten slide.
        self._directory.remove_files([_STANDALONE_FILE_NAME])
        store.write_document(
            "written", "cohort", _CohortFileList(tuple(files.values()), self._source_key)
        )
