"""Validation and submission of corrections, and analysis of the corrected slides."""
