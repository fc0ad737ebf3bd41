"""Measure how image classifiers hold up against edits that keep a photo's class."""
