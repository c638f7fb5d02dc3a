"""Which stages share a kernel, on which tile; and the record of what was decided."""
