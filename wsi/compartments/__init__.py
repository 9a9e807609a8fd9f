"""Classification of tissue into compartments, such as tumor and stroma, on a grid of cells."""
