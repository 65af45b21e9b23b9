{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "oarlock.labels" . | fromYaml) $monitoring.labels }}
{{- if $monitoring.dashboards }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: oarlock-dashboards
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "oarlock.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  {{- (.Files.Glob "files/dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
{{- if $monitoring.podMonitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: oarlock-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      {{- include "oarlock.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # Its `namespace` label is that of the job or deployment, not its own.
    - {port: metrics, honorLabels: true}
{{- range $component, $port := dict "router" "metrics" "engine" "http" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: oarlock-{{ $component }}s
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels:
      app.kubernetes.io/managed-by: oarlock
      app.kubernetes.io/component: {{ $component }}
  podMetricsEndpoints:
    - port: {{ $port }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_oarlock_dev_servingdeployment], targetLabel: serving_deployment}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_oarlock_dev_pool], targetLabel: pool}
{{- end }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: oarlock
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
