"""The page that a participant opens."""
