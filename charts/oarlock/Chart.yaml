apiVersion: v2
name: oarlock
description: A Kubernetes operator and GPU scheduler that runs PyTorch training and vLLM serving on one pool
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
