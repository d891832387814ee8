"""The catalogue of training techniques."""
