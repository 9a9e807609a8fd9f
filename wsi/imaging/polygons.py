"""Operations on Shapely polygons that several packages use."""

import shapely


def extract_polygons(geometry: shapely.Geometry) -> shapely.Geometry:
    """Return the polygons of `geometry`, without the points and lines that clipping creates."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return shapely.multipolygons(parts[shapely.area(parts) > 0]) or shapely.MultiPolygon()
