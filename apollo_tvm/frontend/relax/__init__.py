"""A user's own Relax module."""
