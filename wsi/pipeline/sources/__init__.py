"""Results and serial sections as the inputs of an analysis."""
