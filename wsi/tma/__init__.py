"""Detection and labeling of tissue microarray (TMA) cores, on arrays in memory."""
