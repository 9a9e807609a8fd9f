"""The correction log, and its application to stored results."""
