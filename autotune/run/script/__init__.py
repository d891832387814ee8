"""A run that tunes a user's own script, or a function that has a length, and trains nothing itself."""
