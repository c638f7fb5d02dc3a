"""The roofline for CPUs, and xgboost's correction of it."""
