apiVersion: v1
kind: Pod
metadata:
  name: oarlock-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "oarlock.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "oarlock.pod" . | nindent 2 }}
  containers:
    - name: test
      {{- include "oarlock.container" . | nindent 6 }}
      command:
        - python
        - -c
        - |
          # Only a leader that has read every resource listens there; the Service also leads to standbys.
          import socket, sys, time
          for attempt in range(300):
              try:
                  socket.create_connection(("oarlock.{{ .Release.Namespace }}.svc", 7400), 2).close()
                  sys.exit(print("An operator leads, and workers can reach it."))
              except OSError as error:
                  cause = error
                  time.sleep(0.2)
          sys.exit(f"No operator leads, or pods can't reach it: {cause}")
