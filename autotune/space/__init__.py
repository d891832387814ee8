"""The settings a search may vary, and the formula it starts from."""
