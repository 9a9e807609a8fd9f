"""The column declarations of the tables that `wsi mvd` writes."""

from wsi.declarations import Column, highest, ratio_over, total
from wsi.pipeline.object_columns import OBJECT_LOCATION_COLUMNS
from wsi.study.columns import AREA, CENTRE, LOCATION_COLUMNS, OUTLINE

KIND_COLORS = {
    "microvessel": (0, 190, 90),
    "large": (40, 90, 220),
    "tuft": (200, 40, 200),
    "removed": (130, 130, 130),
}
VESSELS = {
    "id": Column("int64", "Number of the vessel on its slide, from 1."),
    **OUTLINE,
    **OBJECT_LOCATION_COLUMNS,
    "kind": Column(
        "string", "microvessel, large, tuft, or removed by a person. Only microvessels count."
    ),
    "reviewed": Column("bool", "A person added or removed it. An added one has no measures."),
    "area_um2": Column("double", "Area of wall and lumen."),
    "lumen_area_um2": Column("double", "Unstained area that the wall encloses."),
    "stain_area_um2": Column("double", "Area of the stained wall."),
    "perimeter_um": Column("double", "Length of the outline."),
    "calibre_um": Column(
        "double", "Diameter of the largest circle that fits inside; empty for a tuft."
    ),
    "elongation": Column(
        "double", "Long over short axis of the ellipse with the same moments; empty for a tuft."
    ),
    "pericyte_contact": Column(
        "double", "Fraction of the outline within 2 µm of red; double stains only."
    ),
    "mature": Column("bool", "Pericyte contact reaches mature_contact; double stains only."),
    "unsplit_share": Column(
        "double", "1 / the number of vessels that touch as one piece; sums to Weidner's count."
    ),
}
HOTSPOTS = {
    "kind": Column(
        "string", "weidner, chalkley, or unsplit: the one field of weidner_mvd_per_mm2."
    ),
    **LOCATION_COLUMNS,
    "rank": Column("int64", "1 for the densest."),
    **CENTRE,
    "radius_um": Column("double", "Radius of the field."),
    "tissue_mm2": Column("double", "Tissue in the field."),
    "n_vessels": Column("int64", "Microvessels whose centre is in the field."),
    "mvd_per_mm2": Column("double", "Density of microvessels in the field."),
    "chalkley": Column(
        "int64", "Maximum over rotations of the 25 points on microvessels; chalkley fields only."
    ),
}
SUBIMAGES = {
    **CENTRE,
    "area_p": Column("double", "Pixels of red (P, pericytes)."),
    "area_e": Column("double", "Pixels of brown (E, endothelium)."),
    "area_white": Column("double", "Pixels of white."),
    "area_blue": Column("double", "Pixels of blue."),
    "circularity_p": Column(
        "double", "Area-weighted mean of 4πA/P² over red regions, each at most 1."
    ),
    "gamma_pe": Column("double", "Γ: pixels of E within the 5 x 5 dilation of P."),
    "gamma_ep": Column("double", "Γ: pixels of P within the 5 x 5 dilation of E."),
    "gamma_ew": Column("double", "Γ: pixels of white within the 5 x 5 dilation of E."),
    "gamma_pe_per_p": Column("double", "Γ(P, E) over the area of P; 0 if there is none."),
    "gamma_pe_per_e": Column("double", "Γ(P, E) over the area of E; 0 if there is none."),
    "fractal_p": Column("double", "Box-counting dimension of P; 0 if there is none."),
    "fractal_e": Column("double", "Box-counting dimension of E; 0 if there is none."),
    "p_angiogenesis": Column("double", "The SVM's probability; double stains only."),
    **OBJECT_LOCATION_COLUMNS,
}
MEASURES = {
    **AREA,
    "n_vessels": Column("int64", "Microvessels.", total, label="Microvessels"),
    "mvd_per_mm2": Column(
        "double",
        "Microvessels per tissue area; empty if the stain needs review.",
        ratio_over("tissue_mm2"),
    ),
    "suggested_mvd_per_mm2": Column(
        "double", "The MVD, if the stain needs review.", label="Suggested MVD/mm²"
    ),
    "model_n_vessels": Column("int64", "The model's count, if vessels were corrected."),
    "model_mvd_per_mm2": Column("double", "The model's MVD, if vessels were corrected."),
    "hotspot_mvd_per_mm2": Column(
        "double",
        "Mean of the Weidner fields with the highest total count; for a patient, the highest.",
        highest,
        label="Hot-spot MVD/mm²",
    ),
    "weidner_mvd_per_mm2": Column(
        "double",
        "Weidner's original measure: the single densest field, with connected stain counted once; "
        "for a patient, the highest.",
        highest,
        label="Weidner MVD/mm²",
    ),
    "area_fraction": Column("double", "Stained wall over tissue area.", ratio_over("tissue_mm2")),
    "chalkley": Column(
        "double",
        "Mean Chalkley-style count of the densest fields; for a patient, the highest.",
        highest,
    ),
    "n_mature": Column("int64", "Microvessels with adjoining red.", total),
    "pericyte_coverage": Column(
        "double", "Mature fraction of microvessels.", ratio_over("n_vessels")
    ),
    "mature_mvd_per_mm2": Column(
        "double", "Density of mature microvessels.", ratio_over("tissue_mm2")
    ),
    "immature_mvd_per_mm2": Column(
        "double", "Density of immature microvessels.", ratio_over("tissue_mm2")
    ),
    "n_subimages": Column("int64", "Subimages that the SVM classified.", total),
    "angiogenic_share": Column(
        "double", "Fraction of subimages classified as positive.", ratio_over("n_subimages")
    ),
    "n_hotspots": Column("int64", "Weidner fields that fit in the tissue."),
    "angiogenic_mvd_per_mm2": Column("double", "MVD within the area classified as positive."),
    "n_vessels_unsplit": Column("int64", "Count with touching vessels as one (Weidner's rule)."),
    "n_large": Column("int64", "Vessels too wide to be microvessels."),
    "n_tufts": Column("int64", "Glomeruli, with exclude_glomeruli; else 0."),
    "large_stain_share": Column("double", "Fraction of vessel stain in large vessels."),
    "tuft_stain_share": Column("double", "Fraction of vessel stain in tufts."),
    "unresolved_stain_share": Column(
        "double", "Fraction of strong stain outside vessels or in an unresolved mass or network."
    ),
    "other_stain_share": Column(
        "double", "Fraction of stain that is shaped like cells, nuclei or sheets."
    ),
    "fold_mm2": Column("double", "Folded tissue, excluded from count and area."),
    "blur_mm2": Column("double", "Blurred tissue, excluded from count and area."),
}
SLIDE_MEASURES = {
    "stain": Column("string", "single or double."),
}
