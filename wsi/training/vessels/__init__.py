"""Training of the vessel network, the color tree and the angiogenesis classifier."""
