"""The OpenAI-compatible front of a ServingDeployment. It holds no Kubernetes credentials."""
