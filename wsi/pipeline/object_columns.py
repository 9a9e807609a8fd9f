"""Declaration of the columns that `Scope.locate_points` computes for tables of objects."""

from wsi.declarations import Column
from wsi.study.columns import LOCATION_COLUMNS

OBJECT_LOCATION_COLUMNS = {
    "region": Column(
        "string", "Class of the region, with --roi. Where classes overlap, the first."
    ),
    "regions": Column(
        "string", "Every class whose region contains the centre, joined by a vertical bar."
    ),
    "core": LOCATION_COLUMNS["core"],
}
