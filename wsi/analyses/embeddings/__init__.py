"""`wsi embed`: one vector per tile, from an ONNX file or a Hugging Face model."""
