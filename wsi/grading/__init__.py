"""Features and classifiers for Gleason grading. The functions operate on arrays and do no I/O."""
