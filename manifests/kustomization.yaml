# `kubectl apply -k manifests/` installs what the chart does with its default values.
resources:
  - namespace.yaml
  - ../charts/oarlock/files
  - operator.yaml
