"""A user's own script: its command line, what is read from its output, and what the search aims for."""
