"""Seeded synthetic slides with ground truth, at 0.5 µm per pixel, for the demo and tests."""
