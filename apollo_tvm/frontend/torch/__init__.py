"""Converters from torch's ATen operators to Relax. Only `graph` and `symbols` need torch."""
