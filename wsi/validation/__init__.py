"""Comparison of automatic object counts with manual counts in randomly sampled fields."""
