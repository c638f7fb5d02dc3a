"""The Multi-Dimensional Homomorphism: the one form that planning and scheduling read."""
