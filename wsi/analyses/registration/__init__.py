"""`wsi register`: align serial sections to their reference slides."""
