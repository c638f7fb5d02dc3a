"""The way down: the entry points, the list of passes, and the driver that fuses."""
