"""Measurements of the neighborhood of each nucleus."""

from collections.abc import Mapping

import numpy as np
import scipy

from wsi.types import Array


class NeighborhoodIndex:
    """A k-d tree of a slide's nuclei. `points` are in µm; `class_masks` has a mask per class."""

    def __init__(
        self,
        points: Array,
        orientation_deg: Array,
        class_masks: Mapping[str, Array],
        radius_um: float,
    ) -> None:
        self.points, self.tree = points, scipy.spatial.KDTree(points, balanced_tree=False)
        self.orientation_deg = orientation_deg
        self.class_masks = class_masks
        self.radius_um = radius_um

    def compute_columns(self, indices: Array) -> dict[str, Array]:
        """Return the neighborhood columns of the nuclei at `indices`.

        A nucleus is not counted as its own neighbor.
        """
        pairs = scipy.spatial.KDTree(self.points[indices]).sparse_distance_matrix(
            self.tree, self.radius_um, output_type="ndarray"
        )
        pairs = pairs[indices[pairs["i"]] != pairs["j"]]
        # Sort the pairs, so that floating-point sums do not depend on `indices`.
        pairs = pairs[np.argsort(pairs["j"], kind="stable")]
        query_indices, neighbor_indices = pairs["i"], pairs["j"]
        neighbor_counts = np.bincount(query_indices, minlength=len(indices))

        def compute_mean(values: Array) -> Array:
            return np.bincount(query_indices, values, len(indices)) / np.where(
                neighbor_counts, neighbor_counts, np.nan
            )

        nearest_distances = self.tree.query(self.points[indices], 2)[0][:, 1]
        angle_differences = np.radians(
            self.orientation_deg[neighbor_indices] - self.orientation_deg[indices[query_indices]]
        )
        return {
            "nearest_neighbour_um": np.where(
                np.isfinite(nearest_distances), nearest_distances, np.nan
            ),
            "n_neighbours": neighbor_counts,
            "neighbour_distance_um": compute_mean(pairs["v"]),
            "neighbour_alignment": compute_mean(np.cos(2 * angle_differences)),
            **{
                f"neighbour_{name}_share": compute_mean(mask[neighbor_indices])
                for name, mask in self.class_masks.items()
            },
        }
