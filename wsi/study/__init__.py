"""The state of an output directory: slide registry, records, corrections and result files."""
