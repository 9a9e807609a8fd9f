"""Detection of tissue, isolated cells, ink and smudges on a slide's overview."""
