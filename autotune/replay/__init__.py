"""The search, run against a finished sweep."""
