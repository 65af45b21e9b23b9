# Whoever may view or edit a namespace's Deployments may do the same with Oarlock's resources. Queues stay with the
# cluster's administrators, and statuses with the operator.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: oarlock-view
  labels:
    {{- include "oarlock.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [oarlock.dev]
    resources: [trainingjobs, servingdeployments, servingdeployments/scale, adaptercatalogs, queues]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: oarlock-edit
  labels:
    {{- include "oarlock.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [oarlock.dev]
    resources: [trainingjobs, servingdeployments, servingdeployments/scale, adaptercatalogs]
    verbs: [create, update, patch, delete, deletecollection]
