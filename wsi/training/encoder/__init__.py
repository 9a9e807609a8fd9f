"""Training of the tissue encoder, whose features the compartment models classify."""
