"""Measurements of accuracy, speed and scale. Each module runs with ``python -m``."""
