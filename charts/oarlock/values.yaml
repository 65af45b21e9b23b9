# Full references. Build the images from this repository and push them where your nodes can pull: see docs/install.md.
images:
  operator: oarlock/operator:0.1.0
  training: oarlock/training:0.1.0
  vllm: oarlock/vllm:0.1.0
  pullPolicy: IfNotPresent

# For the operator's own pods. Workloads use those of their pod template or service account.
imagePullSecrets: []

# The namespaces in which Oarlock acts, and may write. With none, all. They must exist.
watchedNamespaces: []

# One replica leads; the others wait with warm caches.
replicas: 2
resources:
  requests: {cpu: 200m, memory: 256Mi}
  limits: {memory: 2Gi}
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}
logLevel: INFO

scheduler:
  # A gang that is not bound whole this long after it was given nodes is rolled back.
  bindDeadlineSeconds: 120
  # A gang is not paused, moved or evicted before it has run this long.
  minimumRunSeconds: 300
  # An elastic job does not grow this soon after its size changed.
  resizeCooldownSeconds: 60

monitoring:
  # A ConfigMap that Grafana's dashboard sidecar picks up.
  dashboards: true
  # These two need the Prometheus Operator's CRDs.
  podMonitors: false
  alerts: false
  # For the PodMonitors and the PrometheusRule, such as `release: kube-prometheus-stack`.
  labels: {}
  # Engines' NetworkPolicies let this namespace read their metrics.
  prometheusNamespace: ""
