"""Scaling laws, and fitting them to finished runs."""
