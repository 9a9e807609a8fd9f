"""Training of the nuclei network. Requires the "train" extra."""
