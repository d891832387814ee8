"""Runs the calls of a user's script or function as child processes."""
