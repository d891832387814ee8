"""Ray: the embedded instance, warm workers, and trials on Tune."""
