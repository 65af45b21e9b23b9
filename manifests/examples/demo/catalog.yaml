apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: adapters
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: oarlock.dev/v1alpha1
kind: AdapterCatalog
metadata:
  name: adapters
spec:
  baseModel: HuggingFaceTB/SmolLM2-135M-Instruct
  storage: {uri: pvc://adapters/catalog}
  maxRank: 16
