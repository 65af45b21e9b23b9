"""What the operator does about each resource, and the frame that they share."""
