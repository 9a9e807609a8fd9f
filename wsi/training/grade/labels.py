"""Readers of grade labels: label tables, annotated regions, reviews and edited grades.csv files."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from wsi import storage
from wsi.declarations import REGION_EDIT_KINDS
from wsi.errors import UsageError
from wsi.grading import isup
from wsi.grading.parameters import ANY_CANCER, PATTERNS
from wsi.io import tables
from wsi.io.cohort import SlideInput
from wsi.results.reader import Results, open_results
from wsi.study import input_copies
from wsi.training.labels import LabeledImage, is_study, read_labeled_images

Grade = tuple[int, int]
"""Primary and secondary, as indices into `PATTERNS`, or `ANY_CANCER` twice."""

_COLUMNS = {
    "label": ("pattern", "gleason_score", "gleason", "score", "label", "grade"),
    "laboratory": ("laboratory", "lab", "provider"),
    **{name: (name,) for name in ("primary", "secondary", "core", "region", "n_windows")},
}
_CANCER_LABELS = ("cancer", "malignant")


@dataclass(frozen=True)
class Label:
    item: LabeledImage
    grade: Grade | None
    """None where the classes of the annotated regions are the labels."""


def parse_grade(text: str) -> Grade | None:
    """Parse `text` such as "G3", "3+4=7", "benign" or "cancer". Return None if invalid."""
    if text.casefold().strip() in _CANCER_LABELS:
        return ANY_CANCER, ANY_CANCER
    if (patterns := isup.parse_patterns(text)) is None:
        return None
    indices = [PATTERNS.index(str(pattern)) for pattern in patterns] or [0]
    return indices[0], indices[-1]


def format_grade(first: int, second: int) -> str:
    return "+".join((*PATTERNS, _CANCER_LABELS[0])[k] for k in dict.fromkeys((first, second)))


def read_labels(source: str, default_mpp: float | None) -> list[Label]:
    if is_study(source):
        return list(_read_reviewed_grades(open_results(source)))
    items = list(read_labeled_images([source], default_mpp, _COLUMNS))
    if "n_windows" in items[0].row.values:
        if labels := list(_read_grades_table(items, storage.resolve_location(source))):
            return labels
        raise UsageError(f"{storage.redact_urls(source)}: no row has a gleason_score")
    labels = []
    for item in items:
        text = _join_patterns(item.row) or item.row.get_text("label")
        labels.append(
            Label(item, None if item.labels and not text else _parse_row_grade(item.row, text))
        )
    return labels


def _join_patterns(row: tables.Row) -> str | None:
    return "+".join(filter(None, (row.get_text("primary"), row.get_text("secondary")))) or None


def _parse_row_grade(row: tables.Row, text: str | None) -> Grade:
    if (grade := parse_grade(text or "")) is None:
        raise row.create_error(
            f"the label {text or ''!r} is not benign, cancer, a pattern (3, 4, 5) or a score "
            "such as 3+4"
        )
    return grade


def _read_grades_table(items: list[LabeledImage], url: str) -> Iterator[Label]:
    """Yield a label for each scored row of the grades.csv at `url`.

    Slide names are resolved through the output directory that contains the file.
    """
    try:
        results = open_results(url.rpartition("/")[0])
    except UsageError:
        raise UsageError(
            f"{url} is a table of results; put it in its output directory, "
            "which records the slide locations"
        ) from None
    model_scores = {
        (record.slide, row.get("core"), row.get("region")): row.get("gleason_score")
        for slide in results.slides.values()
        for record in slide.records
        for row in record.tables.get("grades", ())
    }
    for item in items:
        row, name = item.row, item.row.require_text("image")
        grades = {
            _parse_row_grade(row, text)
            for text in (_join_patterns(row), row.get_text("label"))
            if text
        }
        if len(grades) > 1:
            # A reviewer edits either the score or the patterns; discard the unedited model score.
            grades -= {
                parse_grade(
                    model_scores.get((name, row.get_text("core"), row.get_text("region"))) or ""
                )
            }
        if len(grades) > 1:
            raise row.create_error("gleason_score disagrees with primary and secondary; empty one")
        if name not in results.slides:
            raise row.create_error(f"the output directory has no slide {name!r}")
        if grades:
            yield Label(_restore_slide_entry(results, name, item), grades.pop())


def _read_reviewed_grades(results: Results) -> Iterator[Label]:
    """Yield the scores that reviewers entered or accepted, excluding unreviewed predictions."""
    has_labels = False
    for row in results.grades.dropna(subset=["gleason_score", "corrections"]).to_dict("records"):
        if f"scored {row['gleason_score']}" in row["corrections"].split("; "):
            location = {
                name: row[name] for name in ("core", "region") if isinstance(row[name], str)
            }
            table_row = tables.Row(
                ", ".join([results.store.url, row["slide"], *location.values()]), location, {}
            )
            patient = row["patient"] if isinstance(row["patient"], str) else None
            item = LabeledImage(SlideInput(""), None, patient, table_row)
            yield Label(
                _restore_slide_entry(results, row["slide"], item),
                _parse_row_grade(table_row, row["gleason_score"]),
            )
            has_labels = True
    if not has_labels:
        raise UsageError(
            f"{results.store.url} has no reviewed score; enter scores with wsi view or wsi review"
        )


def _restore_slide_entry(results: Results, name: str, item: LabeledImage) -> LabeledImage:
    """Return `item` with the pixel size, cores and regions that slide `name` was graded with."""
    slide_results = results[name]
    record = next(
        (candidate for candidate in slide_results.records if "grades" in candidate.tables), None
    )
    roi = item.labels or (
        record and input_copies.get_input_urls(slide_results.store, record).get("roi")
    )
    drawn_edits = results.study.correction_log.get_active_edits(
        slide_results.slide_record, REGION_EDIT_KINDS
    )
    if item.row.get_text("region") and not roi and not drawn_edits:
        raise item.row.create_error("the row names a region; add a column roi with its region file")
    cores = slide_results.get_url("cores.csv") if "cores.csv" in slide_results.files else None
    slide = slide_results.slide
    entry = SlideInput(
        slide.url,
        mpp=slide.mpp,
        scene=slide_results.slide_record.scene,
        cores=cores,
        edits=drawn_edits,
    )
    return replace(item, entry=entry, labels=roi or None)
