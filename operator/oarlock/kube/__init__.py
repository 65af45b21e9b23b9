"""Talking to the API server: a JSON client, watch caches and the leader Lease."""
