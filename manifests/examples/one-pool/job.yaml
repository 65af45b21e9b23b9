apiVersion: oarlock.dev/v1alpha1
kind: TrainingJob
metadata:
  name: elastic
spec:
  workers: {min: 2, max: 16}  # It takes every GPU that serving leaves.
  template:
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: train
          image: oarlock/training:0.1.0
          command: [python, /script/train.py]
          resources: {limits: {nvidia.com/gpu: 1}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: script, mountPath: /script}]
      volumes: [{name: script, configMap: {name: elastic-script}}]
