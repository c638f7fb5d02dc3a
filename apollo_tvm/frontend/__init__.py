"""From what users have to a Relax module."""
