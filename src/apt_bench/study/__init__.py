"""Asking people whether edits look real and keep their class (the paper's Table 6). Imports no torch."""
