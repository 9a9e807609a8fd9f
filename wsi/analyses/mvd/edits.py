"""Manual additions and removals of vessels. Removed vessels remain in the table."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import shapely

from wsi.io.edits import VesselEdit
from wsi.types import Array, Json

_ADDED_RADIUS_UM = 4


class VesselEditor:
    """Applies edits to tables of vessels, and lists ineffective edits in `unapplied`."""

    def __init__(self, edits: Mapping[str, VesselEdit], mpp: float) -> None:
        self._edits, self._mpp = edits, mpp
        self._points = shapely.STRtree([edit.shape for edit in edits.values()])
        self.unapplied = {k: "no microvessel is found there" for k, e in edits.items() if not e.add}

    def mark_removed(self, band: pd.DataFrame) -> pd.DataFrame:
        """Mark the removed vessels of `band`, and record additions that the model also detects."""
        if not (self._edits and len(band)):
            return band.assign(reviewed=False)
        outlines, keys = shapely.from_wkb(band["geometry"].to_numpy()), list(self._edits)
        kinds = band["kind"].to_numpy(object, copy=True)
        rows, edit_indices = self._points.query(outlines, "intersects")
        # Apply edits in order: a vessel may be removed and another added at the same position.
        for edit_index, row in sorted(zip(edit_indices.tolist(), rows.tolist(), strict=True)):
            key, edit = keys[edit_index], self._edits[keys[edit_index]]
            if kinds[row] != "microvessel":
                continue
            if not edit.add:
                kinds[row] = "removed"
                self.unapplied.pop(key, None)
            elif not (edit.besides and shapely.intersects_xy(outlines[row], *edit.besides)):
                self.unapplied[key] = "the model finds this vessel itself"
        return band.assign(kind=kinds, reviewed=kinds == "removed")

    def merge_unapplied(self, band_unapplied: Mapping[str, str]) -> None:
        """Add what another editor, which processed another band, has in its `unapplied`."""
        self.unapplied = {
            key: reason
            for key, reason in (self.unapplied | dict(band_unapplied)).items()
            if self._edits[key].add or (key in self.unapplied and key in band_unapplied)
        }

    def create_added_rows(self) -> pd.DataFrame | None:
        """Return a row for each addition that no band has, with a position and empty measures."""
        added = [
            edit for key, edit in self._edits.items() if edit.add and key not in self.unapplied
        ]
        if not added:
            return None
        x, y = np.transpose([edit.at for edit in added])
        disks = shapely.buffer(shapely.points(x, y), _ADDED_RADIUS_UM / self._mpp, quad_segs=4)
        unmeasured = (
            "area_um2",
            "lumen_area_um2",
            "stain_area_um2",
            "elongation",
            "pericyte_contact",
        )
        return pd.DataFrame({"x": x, "y": y, "geometry": shapely.to_wkb(disks)}).assign(
            **dict.fromkeys((*unmeasured, "perimeter_um", "calibre_um"), np.nan),
            kind="microvessel",
            unsplit_share=[float(edit.besides is None) for edit in added],
            unresolved=False,
            hollow=False,
            coreless_um2=0.0,
            reviewed=True,
        )

    def record_uncounted(self, vessels: pd.DataFrame) -> None:
        """Record the additions among `vessels`, which are outside the tissue, as unapplied."""
        positions = set(map(tuple, vessels[["x", "y"]][vessels["reviewed"]].to_numpy().tolist()))
        for key in (key for key, edit in self._edits.items() if edit.add and edit.at in positions):
            self.unapplied[key] = "it lies outside the tissue that is analysed"


def is_counted_by_model(vessels: pd.DataFrame) -> Array:
    """Return the mask of `vessels` that the model classified as microvessels, ignoring edits."""
    reviewed = vessels["reviewed"].to_numpy(bool) if "reviewed" in vessels else False
    return np.where(reviewed, vessels["kind"] == "removed", vessels["kind"] == "microvessel")


def compute_model_measures(vessels: pd.DataFrame, area_mm2: float) -> Json:
    """Return the uncorrected count and density of `vessels`, or {} if none was edited."""
    if not vessels["reviewed"].any():
        return {}
    count = int(is_counted_by_model(vessels).sum())
    return {"model_n_vessels": count, "model_mvd_per_mm2": count / area_mm2 if area_mm2 else None}
