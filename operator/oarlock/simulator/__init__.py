"""Replays traces through the same scheduler, autoscaler and routing code that the operator runs."""
