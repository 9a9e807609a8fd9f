"""`wsi mvd`: vessels, subimage features and microvessel density."""
