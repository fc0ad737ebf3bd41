"""Training classifiers on sets of edits, or with PGD on the fly."""
