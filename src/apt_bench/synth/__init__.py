"""Pictures of what a classifier has learned. Nothing that makes, scores or ranks a set imports this."""
