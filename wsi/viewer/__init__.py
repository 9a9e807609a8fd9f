"""The local HTTP server of `wsi view`. Its web application is in static/."""
