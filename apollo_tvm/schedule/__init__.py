"""Layer I: one schedule per canonical form per target, each under the tile-loop contract."""
