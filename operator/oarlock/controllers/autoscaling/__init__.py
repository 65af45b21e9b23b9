"""The live side of the autoscaler: scrapes in, sizes into the status, from which the serving controller takes them."""
