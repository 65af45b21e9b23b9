apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "oarlock.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "oarlock.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "oarlock.selector" . | nindent 8 }}
    spec:
      serviceAccountName: oarlock
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ quote .Values.images.operator }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          command: [python, -m, oarlock.controllers]
          env:
            - name: OARLOCK_SETTINGS
              value: {{ include "oarlock.settings" . | fromYaml | toJson | quote }}
            # kopf looks up the user's name, which an arbitrary uid doesn't have.
            - {name: USER, value: oarlock}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: coordinator, containerPort: 7400}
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: v1
kind: Service
metadata:
  {{- include "oarlock.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    {{- include "oarlock.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
    - {name: coordinator, port: 7400, targetPort: coordinator}
