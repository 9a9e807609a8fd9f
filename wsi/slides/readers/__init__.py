"""Readers for each slide file format, and format detection."""
