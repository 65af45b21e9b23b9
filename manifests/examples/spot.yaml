# Trains on whatever spot GPUs there are. A reclaimed node costs no restart budget, and the other workers go on.
# Needs the AdapterCatalog `support` and the Secret `s3` (AWS_*).
apiVersion: oarlock.dev/v1alpha1
kind: TrainingJob
metadata:
  name: billing
spec:
  workers: {min: 2, max: 16}
  recipe:
    model: {uri: hf://Qwen/Qwen2.5-7B-Instruct}
    data: {uri: s3://datasets/billing.jsonl, secretRef: {name: s3}}
    batchSize: 64
  checkpoint: {uri: s3://checkpoints/billing, secretRef: {name: s3}}
  publish: {catalog: support, adapter: billing}
  template:
    spec:
      nodeSelector: {karpenter.sh/capacity-type: spot}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # No longer than the cloud's own warning.
      terminationGracePeriodSeconds: 90
