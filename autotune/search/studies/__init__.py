"""A run's trials as an Optuna study, in the user's own metric."""
