"""`wsi distances`: the distance from each object of a result to the nearest shape of another."""
