"""Input size limits, checked before memory is allocated. Real slides are below all of them."""

SLIDE_SIDE_PX = 1_000_000
SLIDE_SIDE_MM = 300
# A PNG, a JPEG or one TIFF strip can only be decoded whole.
WHOLE_IMAGE_PX = 250_000_000
TILE_SIDE_PX = 8192
REGION_FILE_BYTES = 256 * 2**20
REGION_VERTICES = 1_000_000
# A model traces every tissue border, which a person does not.
RESULT_REGION_VERTICES = 20_000_000
TABLE_BYTES = 64 * 2**20
TABLE_CELLS = 5_000_000
COMPARTMENT_CLASSES = 12
COMPARTMENT_TRAINING_SLIDES = 2000
# The slide's area, glass included, times the number of classes. The reduce needs 0.15 MB for each.
COMPARTMENT_CLASS_MM2 = 20_000
# The tiles that would cover a slide, glass included, for `embed`, `TileDataset` and `instances`.
SLIDE_TILES = 20_000_000
# Each value is a Parquet column.
EMBEDDING_LENGTH = 16_384
# The rows of either table of one slide. The reduce holds every distance.
DISTANCE_OBJECTS = 50_000_000
# The objects of `instances=True` on one slide. The reduce needs about 40 bytes for each.
INSTANCE_OBJECTS = 50_000_000

# Pixel sizes outside this range (µm) are default print resolutions or unit errors.
PLAUSIBLE_MPP = (0.05, 20.0)
COARSEST_ANALYSIS_MPP = 1.0
