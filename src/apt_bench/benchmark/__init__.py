"""What the commands share: photos, classifiers, and the stored formats of sets and results."""
