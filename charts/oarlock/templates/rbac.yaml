apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "oarlock.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "oarlock.metadata" . | nindent 2 }}
rules:
  - apiGroups: [oarlock.dev]
    resources: [trainingjobs, servingdeployments, adaptercatalogs, queues]
    verbs: [get, list, watch]
  - apiGroups: [oarlock.dev]
    resources: [trainingjobs/status, servingdeployments/status, adaptercatalogs/status, queues/status]
    verbs: [update]

  # The scheduler.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/binding], verbs: [create]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes, persistentvolumes, persistentvolumeclaims], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [list, watch]}

  # Events are read because a volume that can't be mounted shows nowhere else.
  - {apiGroups: [""], resources: [events], verbs: [create, list]}

  # Workers prove who they are with a token that is good for nothing else.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}

  # What a ServingDeployment owns. The operator creates API keys, and can read no Secret.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [services, configmaps], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [apps], resources: [deployments], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "oarlock.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: oarlock}
subjects:
  - {kind: ServiceAccount, name: oarlock, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "oarlock.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [oarlock], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "oarlock.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: oarlock}
subjects:
  - {kind: ServiceAccount, name: oarlock, namespace: {{ .Release.Namespace }}}
