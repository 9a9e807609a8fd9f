"""`wsi nuclei`: segment and measure every nucleus."""
