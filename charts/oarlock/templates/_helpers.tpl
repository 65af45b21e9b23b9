{{- /* Names are fixed, because a cluster has one Oarlock: two schedulers would give away the same GPUs. */ -}}

{{- define "oarlock.selector" -}}
app.kubernetes.io/name: oarlock
app.kubernetes.io/component: operator
{{- end }}

{{- define "oarlock.labels" -}}
app.kubernetes.io/name: oarlock
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "oarlock.metadata" -}}
name: oarlock
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "oarlock.labels" . | nindent 2 }}
{{- end }}

{{- define "oarlock.subjects" -}}
subjects:
  - {kind: ServiceAccount, name: oarlock, namespace: {{ .Release.Namespace | quote }}}
{{- end }}

{{- define "oarlock.settings" -}}
namespace: {{ .Release.Namespace | quote }}
watchedNamespaces: {{ toJson .Values.watchedNamespaces }}
prometheusNamespace: {{ .Values.monitoring.prometheusNamespace | quote }}
coordinatorHost: oarlock.{{ .Release.Namespace }}.svc
logLevel: {{ .Values.logLevel }}
images: {{ toJson .Values.images }}
scheduler: {{ toJson .Values.scheduler }}
{{- end }}

{{- define "oarlock.pod" -}}
enableServiceLinks: false
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
{{- with index $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "oarlock.container" -}}
image: {{ quote .Values.images.operator }}
imagePullPolicy: {{ .Values.images.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
