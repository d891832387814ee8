"""Budgets, units, devices and errors: what every other layer shares."""
