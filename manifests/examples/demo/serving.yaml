apiVersion: oarlock.dev/v1alpha1
kind: ServingDeployment
metadata:
  name: smol
spec:
  model: {uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct, name: smol}
  prefill: {replicas: {min: 1}}
  decode: {replicas: {min: 1}}
  adapterCatalog: adapters
