"""The cohort's tables and warnings, derived from the slide registry and the records."""
