import pickle

import numpy as np
import pytest
import shapely

from wsi.imaging import raster
from wsi.imaging.boxes import Box
from wsi.imaging.polygon_index import PolygonIndex


@pytest.mark.parametrize("seed", range(6))
def test_containment_equals_that_of_geos_also_on_edges_and_vertices(seed):
    rng = np.random.default_rng(seed)
    triangles = shapely.polygons(rng.integers(0, 40, (2 + 4 * seed, 3, 2)))
    squares = shapely.box(
        *np.tile(rng.integers(0, 40, (2, 20)), (2, 1)) + np.array([[0], [0], [3], [3]])
    )
    polygon = shapely.union_all(
        shapely.make_valid(triangles, method="structure", keep_collapsed=False)
    )
    polygon = polygon - shapely.union_all(squares)
    lattice = np.indices((90, 90)).reshape(2, -1).T / 2 - 2
    x, y = np.vstack([lattice, shapely.get_coordinates(polygon), rng.uniform(0, 40, (5000, 2))]).T
    index = PolygonIndex(polygon)
    expected = shapely.intersects_xy(polygon, x, y)
    assert (index.contains_points(x, y) == expected).all()
    assert (pickle.loads(pickle.dumps(index)).contains_points(x, y) == expected).all()


def test_each_tile_is_rasterized_from_the_edges_of_its_rows(monkeypatch):
    centers = shapely.points(np.indices((20, 20)).reshape(2, -1).T * 10.0)
    polygon, box = shapely.multipolygons(shapely.buffer(centers, 4)), Box(0, 0, 100, 400)
    expected = raster.rasterize_geometry(polygon, box, (2, 0.5))
    edge_counts, rasterize_edges = [], raster.rasterize_edges

    def count_edges(edges, tile):
        edge_counts.append(len(edges))
        return rasterize_edges(edges, tile)

    monkeypatch.setattr(raster, "rasterize_edges", count_edges)
    index = PolygonIndex(polygon)
    for tile in box.iterate_blocks(7):
        assert (index.rasterize(tile, (2, 0.5)) == expected[tile.slices]).all()
    assert max(edge_counts) < shapely.get_num_coordinates(polygon) / 10
