"""Operations that modify a study: running analyses, applying corrections and removing slides."""
