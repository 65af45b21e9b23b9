"""The scheduler on a live cluster: it fills the pure core's snapshot from the watches, and carries out its decisions."""
