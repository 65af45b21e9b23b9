# A 70B model with split pools, which Oarlock sizes to the SLO within 48 GPUs.
# Needs the Secret `hf` (HF_TOKEN), a ReadWriteMany claim `models`, and your own rack label.
apiVersion: oarlock.dev/v1alpha1
kind: ServingDeployment
metadata:
  name: llama-70b
spec:
  model:
    uri: hf://meta-llama/Llama-3.3-70B-Instruct
    secretRef: {name: hf}
    cache: {claimName: models}
  args: [--max-model-len=32768, --tensor-parallel-size=4]
  slo: {timeToFirstToken: 1500ms, timePerOutputToken: 50ms}
  autoscaling: {gpuBudget: 48}
  topology: {preferred: [topology.example.com/rack]}
  prefill:
    replicas: {min: 1, max: 6}
  decode:
    replicas: {min: 2, max: 10}
