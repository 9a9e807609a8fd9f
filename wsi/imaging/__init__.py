"""Array and geometry operations shared by the image analysis methods."""
