"""Plain torch: layers and optimizers."""
