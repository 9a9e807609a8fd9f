"""Enforcement of one configuration per analysis and output directory."""

from wsi.errors import RunStopped
from wsi.study.records import RecipeRecord, Record
from wsi.study.state import Study
from wsi.study.store import Store


def find_recipe_conflict(study: Study, analysis: str, recipe_record: RecipeRecord) -> str | None:
    """Return why `recipe_record` conflicts with the stored results of `analysis`, or None."""
    if study.recipes.get(analysis, recipe_record).recipe == recipe_record.recipe:
        return None
    if study.is_excluded:
        study = Study.load(study.store)
    records = [r for r in study.finished_records.values() if r.analysis == analysis]
    attempts = [r for r in study.attempts.values() if r.analysis == analysis]
    # After a failure, allow other parameters, because they are the probable fix.
    if not any(attempt.status == "failed" for attempt in attempts):
        records += attempts
    for record in records:
        if keys := record.recipe_record.find_conflicting_keys(recipe_record):
            changes = (
                f"{key} was {record.recipe.get(key)!r}, now {recipe_record.recipe.get(key)!r}"
                for key in keys
            )
            return (
                f"{study.store.url} contains {analysis} "
                f"results with other parameters ({'; '.join(changes)}); "
                "use another output directory, or --overwrite to replace them"
            )
    return None


def store_recipe(store: Store, analysis: str, recipe_record: RecipeRecord) -> None:
    """Store `recipe_record` as the configuration of `analysis`.

    Results that conflict with it are excluded from the tables, but stay on disk until replaced.
    """
    if store.load_recipe_record(analysis) != recipe_record:
        store.write_document("recipes", analysis, recipe_record)


def check_recipe_unchanged(store: Store, record: Record) -> None:
    """Raise `RunStopped` if the stored configuration differs from that of `record`."""
    recipe_record = store.load_recipe_record(record.analysis)
    if recipe_record and recipe_record.recipe != record.recipe:
        raise RunStopped(f"another run changed the {record.analysis} parameters of {store.url}")
