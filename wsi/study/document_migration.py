"""Migration of single documents from formats 1 and 2, in memory, as they are loaded."""

import json
from functools import cache
from importlib import resources

from wsi.study.records import FORMAT_VERSION, LEGACY_CODE_PREFIX
from wsi.types import Json

_FORMAT1_ANALYSES = ("nuclei", "mvd", "grade", "dearray")
_CODE_KEYS = ("function", "prepare", "setup", "reduce", "segmenter", "encoder")
_REMOVED_VESSEL_PARAMETERS = (
    *("bridge_um", "firm_share", "strong_share", "min_strong_um", "min_solid_strong_um"),
    *("min_lumen_share", "min_lumen_um2", "lumen_valley", "solid_valley"),
)


def migrate_document(document: Json, name: str) -> Json:
    """Return a stored `document` in the current format. `name` is its file's stem."""
    format_version = document.get("format_version", FORMAT_VERSION)
    if format_version == FORMAT_VERSION:
        return document
    changes: Json = {"format_version": FORMAT_VERSION}
    if "recipe" in document:
        release = document.get("package_version", f"0.{format_version}.0")
        changes |= _migrate_recipe(document["recipe"], document.get("analysis", name), release)
    if document.get("analysis") in _FORMAT1_ANALYSES:
        # Format 1 lacked this field, and 0.2.0 migrated its records without it.
        changes["declared"] = True
    if "no such file" in (document.get("error") or ""):
        changes["error_code"] = "not_found"
    if "grades" in document.get("tables", {}):
        changes["row_warnings"] = [text for text in document["warnings"] if "got no grade" in text]
    return document | changes


def _migrate_recipe(recipe: Json, analysis: str, release: str) -> Json:
    """Return the fields `recipe` and `default_keys` for a `recipe` that `release` stored."""
    defaults_by_analysis = _read_defaults().get(release, {})
    # User functions have the tissue and region parameters, as dearray does.
    defaults = defaults_by_analysis.get(analysis) or defaults_by_analysis.get("dearray", {})
    default_keys = {key for key in defaults.keys() & recipe.keys() if recipe[key] == defaults[key]}
    if analysis == "mvd":
        default_keys |= recipe.keys() & _REMOVED_VESSEL_PARAMETERS
    code = {key: f"{LEGACY_CODE_PREFIX}{recipe[key]}" for key in _CODE_KEYS if recipe.get(key)}
    if analysis == "grade" and "grade_model" not in default_keys and "encoder" not in code:
        # The encoder of a user's model was not recorded if it was an ONNX file.
        code["encoder"] = LEGACY_CODE_PREFIX
        default_keys.add("encoder")
    return {"recipe": recipe | code, "default_keys": sorted(default_keys)}


@cache
def _read_defaults() -> Json:
    """Return the default recipes, by release and analysis."""
    return dict(json.loads((resources.files(__package__) / "release_defaults.json").read_bytes()))
