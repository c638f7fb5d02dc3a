"""How long a kernel will take."""
