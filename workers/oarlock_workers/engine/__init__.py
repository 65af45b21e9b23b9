"""What runs beside vLLM in an engine pod: the model's download, and the sidecar that routers talk to."""
