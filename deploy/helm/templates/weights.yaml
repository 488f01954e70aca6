{{- range $contract, $weights := .Values.weights }}
{{- $args := list "weigh" $contract }}
{{- range $agent, $weight := $weights }}{{ $args = append $args (printf "%s=%v" $agent $weight) }}{{ end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $.Release.Name }}-weigh-{{ sha256sum $contract | trunc 8 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  template:
    spec:
      restartPolicy: OnFailure
      {{- include "catherd.pod" (dict "root" $ "args" $args) | nindent 6 }}
{{- end }}
