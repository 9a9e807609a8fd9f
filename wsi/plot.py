"""Overlays and maps with Matplotlib, for notebooks and publications."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import shapely

from wsi.errors import UsageError
from wsi.imaging.boxes import Box
from wsi.slides.plane import Plane
from wsi.slides.slide import Slide
from wsi.types import Array

if TYPE_CHECKING:
    import xarray
    from matplotlib.axes import Axes
    from numpy.typing import ArrayLike

_TILE_COLUMNS = {"x", "y", "tile_x", "tile_y", "tissue_fraction"}
_MAX_GRID_CELLS = 10**8


def _draw_background(plane: Plane, box: Box, ax: Axes | None) -> Axes:
    """Draw `box` of `plane` on `ax`, or on new axes, in full-resolution coordinates."""
    from matplotlib import pyplot

    ax = ax or pyplot.subplots(figsize=(8, 8))[1]
    top, left, bottom, right = np.array(box) * np.tile(plane.scale, 2)
    # zorder=0 keeps the image below earlier maps and outlines, so the call order is free.
    ax.imshow(plane.read(box), extent=(left, right, bottom, top), zorder=0)
    ax.set(xlabel="x, pixels", ylabel="y, pixels")
    return ax


def _extract_lines(shapes: Array) -> list[Array]:
    """Return the (n, 2) coordinates of each part and each hole of `shapes` as a separate line."""
    parts = shapely.get_parts(shapes)
    is_polygon = shapely.get_dimensions(parts) == 2
    lines = [*shapely.get_rings(parts[is_polygon]), *parts[~is_polygon]]
    return [shapely.get_coordinates(line) for line in lines]


def overlay(
    slide: Slide,
    objects: pd.DataFrame,
    *,
    x: int = 0,
    y: int = 0,
    size: int = 1000,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw object outlines on a square region of a slide. The axes are full-resolution pixels.

    Parameters
    ----------
    slide : Slide
        The slide to show, such as ``results[name].slide``.
    objects : pandas.DataFrame
        A table with a `geometry` column, such as ``results[name].table("nuclei")``.
    x, y : int
        The top left corner of the square, in full-resolution pixels.
    size : int
        The side length of the square, in full-resolution pixels.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, a new figure is created.
    **style
        Keyword arguments for `LineCollection`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> result = wsi.segment_nuclei("slides", "results")["a"]
    >>> ax = wsi.plot.overlay(result.slide, result.table("nuclei"), x=400, y=400, size=300)
    """
    from matplotlib.collections import LineCollection

    plane = slide.plane()
    ax = _draw_background(plane, Box(y, x, y + size, x + size) & plane.box, ax)
    shapes = objects["geometry"].to_numpy()
    square = shapely.box(x, y, x + size, y + size)
    lines = _extract_lines(shapes[shapely.intersects(shapely.envelope(shapes), square)])
    style = {"colors": "lime", "linewidths": 0.8, **style}
    ax.add_collection(LineCollection(lines, **style), autolim=False)
    return ax


def heatmap(
    slide: Slide,
    values: xarray.DataArray | pd.DataFrame,
    column: str | ArrayLike | None = None,
    *,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw a map or a per-tile table over a slide. The axes are full-resolution pixels.

    Parameters
    ----------
    slide : Slide
        The slide to show, such as ``results[name].slide``.
    values : xarray.DataArray or pandas.DataFrame
        A map with the coordinates `y` and `x` in µm, such as
        ``results[name].map("mvd")["mvd_per_mm2"]``, or a table of this slide with one row per tile.
    column : str or array, optional
        The column of the table to draw, or one value per row. The default is its only numeric
        column other than the tile's position and tissue fraction. Text is drawn as classes.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, a new figure is created.
    **style
        Keyword arguments for `pcolormesh`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> result = wsi.measure_mvd("cd31.tif", "results")["cd31"]
    >>> ax = wsi.plot.heatmap(result.slide, result.map("mvd")["mvd_per_mm2"])
    >>> result = wsi.map_tiles(lambda tile: 1, "slides", "out", size=64, name="m")["a"]
    >>> ax = wsi.plot.heatmap(result.slide, result.table("m"), "tissue_fraction")
    """
    from matplotlib import colormaps

    classes = None
    if isinstance(values, pd.DataFrame):
        series = _select_column(values, column)
        label = series.name or ""
        if not pd.api.types.is_numeric_dtype(series):
            codes, classes = pd.factorize(series, sort=True)
            series = pd.Series(codes).where(codes >= 0)
            style = {"cmap": colormaps["viridis"].resampled(max(len(classes), 1)), **style}
            style |= {"vmin": -0.5, "vmax": len(classes) - 0.5}
        x, y, grid = _rasterize_tiles(values, series.to_numpy(float, na_value=np.nan))
    elif column is not None:
        raise UsageError("column applies only to a table; select the map's variable instead")
    else:
        size_y, size_x = slide.require_pixel_size()
        x, y = values["x"].to_numpy() / size_x, values["y"].to_numpy() / size_y
        grid, label = values.to_numpy(), values.name
    plane = slide.overview()
    ax = _draw_background(plane, plane.box, ax)
    mesh = ax.pcolormesh(x, y, grid, **{"alpha": 0.6, "shading": "auto", **style})
    colorbar = ax.figure.colorbar(mesh, ax=ax, label=str(label), shrink=0.7)
    if classes is not None:
        colorbar.set_ticks(range(len(classes)), labels=list(map(str, classes)))
    return ax


def _select_column(table: pd.DataFrame, column: str | ArrayLike | None) -> pd.Series:
    """Return the values of the per-tile `table` that `column` names or contains."""
    if column is None:
        names = [
            name for name in table.select_dtypes(["number", bool]) if name not in _TILE_COLUMNS
        ]
        if len(names) != 1:
            raise UsageError(f"pass column, one of: {', '.join(map(str, table))}")
        column = names[0]
    if isinstance(column, str):
        if column not in table:
            raise UsageError(f"column={column!r} is not one of: {', '.join(map(str, table))}")
        column = table[column]
    if np.shape(column) != (len(table),) or any(map(np.ndim, pd.Series(column)[:1])):
        raise UsageError(f"column must have one scalar for each of the table's {len(table)} rows")
    return pd.Series(column)


def _rasterize_tiles(table: pd.DataFrame, values: Array) -> tuple[Array, Array, Array]:
    """Return the x and y edges of the tile grid of `table`, and its `values`; NaN elsewhere."""
    if table.empty or not {"x", "y"} <= set(table):
        raise UsageError("the table must have at least one row, and the columns x and y")
    centers = table[["x", "y"]].to_numpy(float)
    if {"tile_x", "tile_y"} <= set(table):
        side = 2 * (centers[0] - table[["tile_x", "tile_y"]].to_numpy(float)[0])
    else:
        gaps = [np.diff(np.unique(coordinates)) for coordinates in centers.T]
        # The center of the first tile is half a side from the origin.
        default_side = np.concatenate([*gaps, 2 * centers.min(0)]).min()
        side = np.array([gap.min() if len(gap) else default_side for gap in gaps])
    start = centers.min(0) - side / 2
    positions = (centers - centers.min(0)) / side
    indices = np.rint(positions).astype(np.intp)
    counts = indices.max(0) + 1
    if (
        not np.allclose(positions, indices, atol=0.01)
        or counts.prod(dtype=float) > _MAX_GRID_CELLS
        or len(np.unique(indices, axis=0)) < len(indices)
    ):
        raise UsageError(
            "the table does not have one row per tile of one slide; select the rows of one slide, "
            "or draw objects with wsi.plot.overlay"
        )
    grid = np.full(counts[::-1], np.nan)
    grid[indices[:, 1], indices[:, 0]] = values
    x, y = (start[axis] + np.arange(counts[axis] + 1) * side[axis] for axis in range(2))
    return x, y, grid
