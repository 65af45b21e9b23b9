"""Decides which workers of a TrainingJob train together.

`job.Job` is a state machine with no I/O and no clock. `server` connects it to agents. Neither knows Kubernetes.
"""
