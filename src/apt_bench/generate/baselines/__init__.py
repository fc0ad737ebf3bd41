"""The attacks that the paper compares APT with."""
