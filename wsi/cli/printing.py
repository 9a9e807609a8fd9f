"""Terminal output and exit status of the CLI commands."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

from typer import Exit

from wsi.errors import SlideUnavailableError

if TYPE_CHECKING:
    import pandas as pd

    from wsi.pipeline.progress import Status
    from wsi.results.reader import Results
    from wsi.slides.slide import Slide
    from wsi.study.records import Record

_MAX_LINES = 20
_PERMANENT_FAILURE_EXIT_CODE = 3


def format_slide_info(slide: Slide) -> str:
    """Return the output of ``wsi info`` for `slide`."""
    info, claimed_mpp = slide.info(), slide.header.declared_mpp
    unknown_mpp_text = (
        "unknown"
        + (f" (the file's {claimed_mpp[1]:.3g} is implausible)" if claimed_mpp else "")
        + "; analyses will need --mpp"
    )
    level_sizes = (f"{width} x {height}" for width, height in info["level_sizes"])
    fields = {
        "width": slide.width,
        "height": slide.height,
        "levels": f"{info['levels']} ({', '.join(level_sizes)})",
        "mpp": " x ".join(f"{size:.6g}" for size in dict.fromkeys(slide.pixel_size[::-1]))
        if slide.pixel_size
        else unknown_mpp_text,
        "format": info["format"],
    }
    return "\n".join(f"{name:8}{value}" for name, value in fields.items())


def print_result(value: Any, *, detailed_exit_code: bool = False) -> None:
    """Print the return `value` of an API function, and exit with 1 if it contains a failure.

    With `detailed_exit_code`, exit with 3 instead if every failure is permanent.
    """
    # Dispatch on the class name to avoid importing the classes. A printer returns True on failure.
    printers = {
        "Results": _print_results,
        "DataFrame": _print_dry_run,
        "Status": _print_status,
        "Model": _print_model_card,
    }
    if printers.get(type(value).__name__, _print_urls)(value):
        is_permanent = detailed_exit_code and not _has_retryable_slides(value)
        raise Exit(_PERMANENT_FAILURE_EXIT_CODE if is_permanent else 1)


def _has_retryable_slides(value: Any) -> bool:
    """Return whether `value` has a slide that is unfinished or whose store was unavailable."""
    return any(
        record.status in ("waiting", "running") or record.error_code == SlideUnavailableError.code
        for record in getattr(value, "attempted", ())
    )


def _print_urls(urls: list[str] | str) -> bool:
    text = urls if isinstance(urls, str) else "\n".join(urls)
    print(text or "nothing to write in that format")
    return False


def _print_model_card(model: Any) -> bool:
    from wsi.models.cards import format_card

    print(format_card(model.card), end="")
    return False


def _print_results(results: Results) -> bool:
    done_records = [record for record in results.attempted if record.status == "done"]
    if len(done_records) <= _MAX_LINES:
        for record in done_records:
            print(f"{record.slide}: {_format_headline(results, record)}")
    _print_review_reasons(done_records)
    _print_truncated(
        _format_warnings(results, {record.slide for record in done_records}), "warnings"
    )
    page = results.paths.get("report.html") or results.paths.get("summary.csv")
    location = f"{results.store.url}/{page}" if page else "the last shard writes the tables"
    print(f"{len(done_records)} done, {len(results.failed)} failed: {location}")
    return len(done_records) < len(results.attempted)


def _format_headline(results: Results, record: Record) -> str:
    from wsi.report import html

    if record.measures.get("status") == "rejected":
        return "rejected"
    names = html.get_headline_columns(results.analyses.values())
    measured_names = [name for name in names if record.measures.get(name) is not None]
    return ", ".join(
        f"{name} {html.format_value(record.measures[name])}" for name in measured_names
    )


def _print_review_reasons(records: list[Record]) -> None:
    """Print the results that need review, with one line per slide and reason."""
    cores: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for record in records:
        flagged_rows = [row for row in record.rows if row.get("needs_review")]
        for row in flagged_rows or [record.measures]:
            if reason := row.get("needs_review"):
                cores[record.slide, reason] |= {row["core"]: None} if row.get("core") else {}
    lines = []
    for (slide, reason), names in cores.items():
        subject = f"{slide} ({', '.join(names)})" if names else slide
        lines.append(f"needs review: {subject}: {reason}")
    _print_truncated(lines, "to review")


def _format_warnings(results: Results, processed_slides: set[str]) -> list[str]:
    """Return the warning lines of `processed_slides` and of the cohort's outlier slides."""
    from wsi.results.cohort.warnings import (
        find_inconsistent_slides,
        get_warnings_by_slide,
        group_warnings,
    )

    warnings_by_slide = get_warnings_by_slide(results.records, results.analyses)
    selected_slides = (
        processed_slides | find_inconsistent_slides(results.records, results.analyses).keys()
    )
    shared_warnings, slide_warnings = group_warnings(
        {slide: texts for slide, texts in warnings_by_slide.items() if slide in selected_slides}
    )
    lines = [f"warning: {len(texts)} slides: {line}" for line, texts in shared_warnings]
    return lines + [
        f"warning: {slide}: {text}" for slide, texts in slide_warnings.items() for text in texts
    ]


def _print_truncated(lines: list[str], overflow_label: str) -> None:
    for line in lines[:_MAX_LINES]:
        print(line)
    if len(lines) > _MAX_LINES:
        print(f"and {len(lines) - _MAX_LINES} more {overflow_label}")


def print_corrections(results: Results) -> None:
    """Print the state of the corrections, and exit with 1 if a result is still stale."""
    rows = results.review.correction_rows
    unapplied_lines = []
    for row in rows:
        if row["state"] in ("waiting", "inapplicable", "damaged"):
            subject = " ".join(
                filter(None, map(row.get, ("slide", "core", "region", "correction")))
            )
            unapplied_lines.append(f"{row['state']}: {subject}: {row['reason']}")
    _print_truncated(unapplied_lines, "that are not applied")
    _print_review_reasons(results.records)
    counts = Counter(row["state"] for row in rows)
    states = ", ".join(f"{count} {state}" for state, count in counts.items())
    print(f"{states or 'no corrections'}; {results.review.needs_review_count} left to review")
    if results.review.stale_records:
        raise Exit(1)


def _print_dry_run(table: pd.DataFrame) -> bool:
    from wsi.report.html import format_count

    problems = table["problems"].dropna()
    info = table.drop(columns="problems").dropna(axis="columns", how="all")
    print(info.astype(object).fillna("-").to_string(index=False))
    for problem in dict.fromkeys(problems):
        print(f"problem: {problem}")
    print(
        f"{format_count(len(table), 'slide')}, {len(problems)} with problems; nothing was written"
    )
    return bool(len(problems))


def _print_status(status: Status) -> bool:
    print(", ".join(f"{count} {state}" for state, count in status.counts.items()))
    is_listed = status.slides["status"].isin(["failed", "running"]) | status.slides["stopped"]
    for row in status.slides[is_listed].to_dict("records"):
        subject, progress = f"{row['slide']} ({row['analysis']})", f"{row['progress']:.0%}"
        if row["status"] == "failed":
            print(f"failed: {subject}: {row['error']}")
        elif row["status"] == "running":
            stall_note = ", but no recent progress; the process may have been killed"
            print(f"running: {subject}: {progress}{stall_note if row['stopped'] else ''}")
        elif row["stopped"]:
            print(f"interrupted: {subject}: {progress} is kept")
    waiting_rows = status.slides[(status.slides["status"] == "waiting") & ~is_listed]
    waiting_slides = waiting_rows["slide"].unique().tolist()
    if waiting_slides:
        omitted_count = len(waiting_slides) - _MAX_LINES
        overflow_text = f" and {omitted_count} more" if omitted_count > 0 else ""
        print(f"waiting: {', '.join(waiting_slides[:_MAX_LINES])}{overflow_text}")
    if status.time_left:
        print(f"time left: {status.time_left}")
    return False
