{{- define "oarlock.selector" -}}
app.kubernetes.io/name: oarlock
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- /* Names are fixed, because a cluster has one Oarlock: two schedulers would give away the same GPUs. */ -}}
{{- define "oarlock.metadata" -}}
name: oarlock
labels:
  {{- include "oarlock.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "oarlock.settings" -}}
namespace: {{ .Release.Namespace | quote }}
coordinatorHost: oarlock.{{ .Release.Namespace }}.svc
logLevel: {{ .Values.logLevel }}
images: {{ toJson .Values.images }}
scheduler: {{ toJson .Values.scheduler }}
{{- end }}
