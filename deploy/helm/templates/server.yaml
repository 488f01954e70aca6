{{- $args := list "serve" "--host" "0.0.0.0" "--no-worker" "--uploads" "/uploads" }}
{{- $server := dict "root" . "part" "server" "args" $args "port" 8000 "replicas" .Values.server.replicas }}
{{ include "catherd.deployment" $server }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  selector: {{- include "catherd.labels" $server | nindent 4 }}
  ports: [{name: http, port: 80, targetPort: http}]
