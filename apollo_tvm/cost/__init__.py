"""What a cost model is, and the logs that it learns from."""
