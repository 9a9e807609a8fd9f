"""`wsi grade`: a Gleason score for each TMA core or specimen."""
