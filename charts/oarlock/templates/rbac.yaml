apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "oarlock.metadata" . | nindent 2 }}
---
# What it needs in the whole cluster: the scheduler counts every pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: oarlock
  labels:
    {{- include "oarlock.labels" . | nindent 4 }}
rules:
  - apiGroups: [oarlock.dev]
    resources: [trainingjobs, servingdeployments, adaptercatalogs, queues]
    verbs: [get, list, watch]
  - {apiGroups: [oarlock.dev], resources: [queues/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods, nodes, persistentvolumes, persistentvolumeclaims, services], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [deployments, controllerrevisions], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # Workers prove who they are with a token that is good for nothing else.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: oarlock
  labels:
    {{- include "oarlock.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: oarlock}
{{ include "oarlock.subjects" . }}
---
# What it needs in the namespaces that it watches.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: oarlock-workloads
  labels:
    {{- include "oarlock.labels" . | nindent 4 }}
rules:
  - apiGroups: [oarlock.dev]
    resources: [trainingjobs/status, servingdeployments/status, adaptercatalogs/status]
    verbs: [patch]
  - {apiGroups: [oarlock.dev], resources: [trainingjobs], verbs: [delete]}  # for ttlSecondsAfterFinished
  - {apiGroups: [""], resources: [pods], verbs: [create, patch, delete]}
  - {apiGroups: [""], resources: [pods/binding], verbs: [create]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  # A volume that can't be mounted shows nowhere but in events.
  - {apiGroups: [""], resources: [events], verbs: [list]}
  # It creates API keys, and can read no Secret.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [services], verbs: [create, update]}
  - {apiGroups: [apps], resources: [deployments], verbs: [create, update]}
  - {apiGroups: [apps], resources: [controllerrevisions], verbs: [create, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create, update]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [create, update, delete]}
{{- range $namespace := .Values.watchedNamespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if $namespace }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: oarlock-workloads
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "oarlock.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: oarlock-workloads}
{{ include "oarlock.subjects" $ }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "oarlock.metadata" . | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [oarlock], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "oarlock.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: oarlock}
{{ include "oarlock.subjects" . }}
