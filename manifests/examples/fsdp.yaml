# Fine-tunes every weight of an 8B model on four 8-GPU nodes of one rack, and exports it for a ServingDeployment.
# Needs the Secrets `hf` (HF_TOKEN) and `s3` (AWS_*), and your own rack label.
apiVersion: oarlock.dev/v1alpha1
kind: TrainingJob
metadata:
  name: llama-8b
spec:
  workers: {min: 4}
  gpuModels: [NVIDIA-H200, NVIDIA-H100-80GB-HBM3]
  topology: {required: topology.example.com/rack}
  recipe:
    method: full
    layout: fsdp
    model: {uri: hf://meta-llama/Llama-3.1-8B-Instruct, secretRef: {name: hf}}
    data: {uri: s3://datasets/support.jsonl, secretRef: {name: s3}}
    batchSize: 128
    activationCheckpointing: true
    export: {uri: s3://models/llama-8b-support, secretRef: {name: s3}}
  checkpoint: {uri: s3://checkpoints/llama-8b, secretRef: {name: s3}}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: train
          resources:
            requests: {cpu: 64, memory: 512Gi}
            limits: {nvidia.com/gpu: 8}
