"""Scoring classifiers on sets, and measuring the sets themselves."""
