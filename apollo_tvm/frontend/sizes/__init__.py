"""Open sizes: their arithmetic, and what a graph takes for granted about them."""
