"""Replays requests through the router's policy and modelled engines, under Oarlock's autoscaler and its peers."""
