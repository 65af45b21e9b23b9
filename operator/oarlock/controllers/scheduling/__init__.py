"""The scheduler on a live cluster: it fills the core's snapshot from the watches, and carries out its decisions."""
