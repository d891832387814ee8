"""The search of a user's script, which gives more training to the trials whose learning curves promise most."""
