"""Attacks, and the harness that turns photos into a stored set."""
