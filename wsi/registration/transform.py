"""The invertible map between two sections, and its file format."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import orjson
import shapely
from numpy.typing import ArrayLike

from wsi.errors import UsageError
from wsi.registration import field_kernels
from wsi.types import Array

_FORMAT_VERSION = 1
_SEGMENTS_PER_CELL = 4


def apply_affine(matrix: Array, points: Array) -> Array:
    """Return the (..., 2) `points` mapped by the 2 x 3 or 3 x 3 affine `matrix`."""
    mapped_points: Array = points @ matrix[:2, :2].T
    mapped_points += matrix[:2, 2]
    return mapped_points


@dataclass(frozen=True, eq=False)
class Transform:
    """A map from the moving slide to the fixed slide, in full-resolution x, y.

    It is defined on a grid over the fixed slide. The grid position g is at ``grid_to_fixed @ g``
    on the fixed slide, and at ``grid_to_moving @ (g + displacements(g))`` on the moving slide.

    Attributes
    ----------
    grid_to_fixed, grid_to_moving : numpy.ndarray
        3 x 3 affine matrices.
    displacements : numpy.ndarray
        (row, column, 2) x, y in grid cells. They are interpolated bilinearly, and the values at
        the edge extend outward.
    is_inverse : bool
        Whether the direction is from the fixed slide to the moving slide instead.
    """

    grid_to_fixed: Array
    grid_to_moving: Array
    displacements: Array = field(default_factory=lambda: np.zeros((2, 2, 2)), repr=False)
    is_inverse: bool = False

    @classmethod
    def from_affine(cls, moving_to_fixed: ArrayLike) -> Self:
        """Return the transform of the 2 x 3 or 3 x 3 matrix `moving_to_fixed`."""
        matrix = np.vstack([np.asarray(moving_to_fixed, np.float64)[:2], (0, 0, 1)])
        return cls(matrix, np.eye(3))

    @property
    def inverse(self) -> Self:
        """The transform in the opposite direction."""
        return replace(self, is_inverse=not self.is_inverse)

    @property
    def affine(self) -> Array:
        """The 3 x 3 matrix that approximates `transform_points`."""
        source, target = self._get_grid_matrices()
        return target @ np.linalg.inv(source)

    def _get_grid_matrices(self) -> tuple[Array, Array]:
        """Return the matrices from the grid to the source slide and to the target slide."""
        matrices = self.grid_to_moving, self.grid_to_fixed
        return matrices[::-1] if self.is_inverse else matrices

    def transform_points(self, xy: ArrayLike) -> Array:
        """Map points.

        Parameters
        ----------
        xy : array_like
            (n, 2) x, y in full-resolution pixels.

        Returns
        -------
        numpy.ndarray
            (n, 2) float64 x, y on the other slide.

        Examples
        --------
        >>> wsi.Transform.from_affine([[2, 0, 10], [0, 2, 0]]).transform_points([[1, 1]]).tolist()
        [[12.0, 2.0]]
        """
        points = np.asarray(xy, np.float64)
        if points.shape[-1:] != (2,):
            raise UsageError(f"xy must have the shape (n, 2), not {points.shape}")
        source, target = self._get_grid_matrices()
        grid_points = apply_affine(np.linalg.inv(source), points.reshape(-1, 2))
        displace = (
            field_kernels.add_displacements
            if self.is_inverse
            else field_kernels.remove_displacements
        )
        # Numba rejects the read-only arrays that a worker unpickles.
        displace(np.require(self.displacements, np.float64, ["C", "W"]), grid_points)
        return apply_affine(target, grid_points).reshape(points.shape)

    def transform_geometries(self, geometries: Any) -> Any:
        """Map shapes. Vertices are inserted in long edges, so that these follow the deformation.

        Parameters
        ----------
        geometries : shapely.Geometry or array_like of them
            In full-resolution pixels.

        Returns
        -------
        shapely.Geometry or numpy.ndarray
            The shapes on the other slide. Polygons are valid.

        Examples
        --------
        >>> import shapely
        >>> transform = wsi.Transform.from_affine([[2, 0, 10], [0, 2, 0]])
        >>> transform.transform_geometries(shapely.box(0, 0, 1, 1)).bounds
        (10.0, 0.0, 12.0, 2.0)
        """
        shapes = np.array(geometries, object)
        if self.displacements.any():
            cell_px = np.linalg.norm(self._get_grid_matrices()[0][:2, :2], -2)
            shapes = shapely.segmentize(shapes, cell_px / _SEGMENTS_PER_CELL)
        shapes = np.array(shapely.transform(shapes, self.transform_points), object)
        # Edges that nearly touch can cross after their vertices have moved.
        is_invalid = np.array(~shapely.is_valid(shapes))
        shapes[is_invalid] = shapely.make_valid(
            shapes[is_invalid], method="structure", keep_collapsed=False
        )
        return shapes[()]

    def to_json(self) -> bytes:
        """Return the content of a transform file."""
        document = {
            "format_version": _FORMAT_VERSION,
            "grid_to_fixed": self.grid_to_fixed.tolist(),
            "grid_to_moving": self.grid_to_moving.tolist(),
            "is_inverse": self.is_inverse,
            "displacements": self.displacements.tolist(),
        }
        return orjson.dumps(document)

    @classmethod
    def from_json(cls, content: bytes | str) -> Self:
        """Parse the `content` of a transform file. Raise `UsageError` if it is invalid."""
        try:
            document = orjson.loads(content)
            if (version := document["format_version"]) != _FORMAT_VERSION:
                raise ValueError(f"format_version is {version}, not {_FORMAT_VERSION}")
            matrices = np.array([document["grid_to_fixed"], document["grid_to_moving"]], np.float64)
            displacements = np.array(document["displacements"], np.float64)
            if matrices.shape != (2, 3, 3) or not (abs(np.linalg.det(matrices)) > 0).all():
                raise ValueError("grid_to_fixed and grid_to_moving must be invertible and 3 x 3")
            if displacements.shape[2:] != (2,) or min(displacements.shape) < 2:
                raise ValueError(f"displacements has the shape {displacements.shape}")
            if not np.isfinite(displacements).all():
                raise ValueError("displacements has missing values")
            return cls(matrices[0], matrices[1], displacements, bool(document["is_inverse"]))
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"invalid transform file: {error!r}") from None
