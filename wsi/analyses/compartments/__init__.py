"""`wsi compartments`: tumor, stroma and other classes of tissue, from a laboratory's own model."""
