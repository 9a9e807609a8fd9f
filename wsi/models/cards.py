"""Markdown rendering of model cards."""

from collections.abc import Iterator, Mapping
from typing import Any

from wsi.models import Card


def format_card(card: Card) -> str:
    """Format `card` as a Markdown page."""
    fields = {
        "Method": card.method,
        "Training data": card.training_data,
        "Licence": card.licence,
        "Limits": card.limits,
    }
    lines = [
        f"# Model card: {card.stage}",
        "",
        *(f"- **{name}:** {text.strip()}" for name, text in fields.items()),
    ]
    lines.append(f"- **Pixel size:** {card.mpp} µm. **Format version:** {card.format_version}.")
    for title, values in (("Scores", card.scores), ("Settings", card.settings)):
        lines += ["", f"## {title}", "", *_format_bullets(values, "")] if values else []
    return "\n".join(lines) + "\n"


def _format_bullets(values: Mapping[str, Any], indent: str) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield f"{indent}- {name}:"
            yield from _format_bullets(value, indent + "  ")
        else:
            items = value if isinstance(value, list) else [value]
            yield (
                f"{indent}- {name}: "
                f"{', '.join(f'{v:.3g}' if isinstance(v, float) else str(v) for v in items)}"
            )
