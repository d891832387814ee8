"""The best model a deadline can buy, and the recipe that made it."""
