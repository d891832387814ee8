"""The work behind the commands and the public Python functions."""
