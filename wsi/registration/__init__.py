"""Alignment of serial sections, on arrays in memory."""
