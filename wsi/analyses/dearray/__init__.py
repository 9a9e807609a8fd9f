"""`wsi dearray`: find and name the cores of tissue microarrays."""
