"""Training of grade models: labels, features, fitting, validation and calibration."""
