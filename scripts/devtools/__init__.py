"""The developers' own tools. They are not part of the wheel."""
