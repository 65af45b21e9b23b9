apiVersion: oarlock.dev/v1alpha1
kind: TrainingJob
metadata:
  name: line
spec:
  runtime: ray
  workers: {min: 2}
  checkpoint: {uri: pvc://line-checkpoints}
  template:
    spec:
      containers:
        - name: train
          image: oarlock/training:0.1.0
          command: [python, /script/train.py]
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: script, mountPath: /script}]
      volumes: [{name: script, configMap: {name: line-script}}]
