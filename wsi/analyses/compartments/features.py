"""The features of the cells of a slide's blocks, for training and for prediction."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from wsi.analyses.grade.encoder import SIDE, Encoder
from wsi.compartments import counterstain, encoder
from wsi.imaging.boxes import Box
from wsi.models import Model
from wsi.models.cells import CELL_PX
from wsi.nuclei.staining import Stain
from wsi.pipeline.scope import Scope
from wsi.slides.plane import ANALYSIS_MPP
from wsi.types import Array

# A user's encoder gives one vector for each square of this many cells, from the window around it.
_SQUARE_CELLS = 4
_WINDOW_SCALE = round(encoder.MPP / ANALYSIS_MPP)
_SQUARE_PX = _SQUARE_CELLS * CELL_PX


@dataclass(frozen=True)
class CellFeatureExtractor:
    """The tissue encoder `network`, and optionally a user's encoder, whose features follow."""

    network: Model
    user_encoder: Encoder | None
    ignores_dab: bool

    def compute_features(
        self, scope: Scope, box: Box, rgb: Array, extra_dab: Array | None = None
    ) -> Array:
        """Return the (row, column, feature) features of `box`, whose pixels at `MPP` are `rgb`.

        With `ignores_dab`, the density image `extra_dab` is removed as if it were on the slide.
        """

        def prepare_image(image: Array, scale: int = 1) -> Array:
            if not self.ignores_dab:
                return image
            hematoxylin, dab = counterstain.unmix_stains(image, scope.tissue.glass)
            if extra_dab is not None:
                enlarged = cv2.resize(extra_dab, None, fx=scale, fy=scale)
                indices = (np.arange(n) % len(enlarged) for n in dab.shape)
                dab = np.maximum(dab, enlarged[np.ix_(*indices)])
            return counterstain.render_hematoxylin(
                counterstain.fill_stained_pixels(hematoxylin, dab, scale)
            )

        features = encoder.encode_cells(self.network, prepare_image(rgb))
        if self.user_encoder is None:
            return features
        return np.dstack([features, _encode_windows(self.user_encoder, scope, box, prepare_image)])


def _encode_windows(
    user_encoder: Encoder, scope: Scope, box: Box, prepare_image: Callable[[Array, int], Array]
) -> Array:
    """Return the vector of `user_encoder` for each cell of `box`."""
    squares, step = box.to_grid_cells(_SQUARE_PX), _SQUARE_PX * _WINDOW_SCALE
    frame, plane = squares.scale(step).expand((SIDE - step) // 2), scope.slide.plane(ANALYSIS_MPP)
    # Reflection, because white beyond the border of a small image would look like a tissue edge.
    top, left, bottom, right = np.abs(np.subtract(frame, frame & plane.box)).tolist()
    rgb = prepare_image(plane.read(frame & plane.box), _WINDOW_SCALE)
    rgb = cv2.copyMakeBorder(rgb, top, bottom, left, right, cv2.BORDER_REFLECT)
    windows = [rgb[y * step :, x * step :][:SIDE, :SIDE] for y, x in np.ndindex(squares.shape)]
    vectors = user_encoder(windows).reshape(*squares.shape, -1)
    cells = box.to_grid_cells(CELL_PX).get_relative_slices(squares.scale(_SQUARE_CELLS))
    return vectors.repeat(_SQUARE_CELLS, 0).repeat(_SQUARE_CELLS, 1)[cells]


def identify_stain(scope: Scope) -> Stain:
    """Return the kind of stain of the slide of `scope`."""
    return scope.sample.pixels.kind
