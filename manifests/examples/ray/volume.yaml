apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: line-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
