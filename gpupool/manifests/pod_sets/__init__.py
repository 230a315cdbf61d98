"""Knows, for each kind of workload, where its pod templates are and how many pods of each run at once."""
