"""`wsi train`: training of model files, with their cards, from labeled images."""
