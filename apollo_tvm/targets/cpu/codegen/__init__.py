"""From tile loops to vector TIR."""
