"""Runs a recipe with DeepSpeed."""
