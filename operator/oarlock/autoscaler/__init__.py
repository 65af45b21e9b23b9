"""Finds the replica counts that meet a latency objective. Pure: samples in, a decision out; no I/O and no clock."""
