"""Label-free distillation of the grading network. Requires the "distil" extra."""
