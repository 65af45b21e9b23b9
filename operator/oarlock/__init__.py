"""The Oarlock operator, its scheduler and its command line."""
