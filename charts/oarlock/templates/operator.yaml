apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "oarlock.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "oarlock.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "oarlock.selector" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: oarlock
      {{- include "oarlock.pod" . | nindent 6 }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "oarlock.selector" . | nindent 20 }}
      containers:
        - name: operator
          {{- include "oarlock.container" . | nindent 10 }}
          command: [python, -m, oarlock.controllers]
          env:
            - name: OARLOCK_SETTINGS
              value: {{ include "oarlock.settings" . | fromYaml | toJson | quote }}
            # kopf looks up the user's name, which an arbitrary uid doesn't have.
            - {name: USER, value: oarlock}
          ports:
            - {name: metrics, containerPort: 8080, protocol: TCP}
            - {name: coordinator, containerPort: 7400, protocol: TCP}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "oarlock.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "oarlock.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics, protocol: TCP}
    - {name: coordinator, port: 7400, targetPort: coordinator, protocol: TCP}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "oarlock.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "oarlock.selector" . | nindent 6 }}
{{- end }}
