{{- range $name, $worker := .Values.workers }}
{{- $args := list "worker" "--host" "0.0.0.0" "--port" "9000" "--slots" (toString ($worker.slots | default 64)) }}
{{- range $worker.agents }}{{ $args = concat $args (list "--agent" .) }}{{ end }}
{{- $replicas := dig "replicas" 1 $worker }}
{{- $pool := dict "root" $ "part" (printf "worker-%s" $name) "args" $args "port" 9000 }}
{{- if not $worker.maxReplicas }}{{ $_ := set $pool "replicas" $replicas }}{{ end }}
---
{{ include "catherd.deployment" $pool }}
{{- if $worker.maxReplicas }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $.Release.Name }}-{{ $pool.part }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $.Release.Name }}-{{ $pool.part }}}
  minReplicas: {{ $replicas }}
  maxReplicas: {{ $worker.maxReplicas }}
  metrics:
    {{- with $worker.cpu }}
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ . }}}}
    {{- end }}
    {{- with $worker.backlog }}
    - type: External
      external:
        target: {type: AverageValue, averageValue: {{ . | quote }}}
        metric:
          name: catherd_agent_tasks
          selector:
            matchLabels: {state: queued}
            {{- with $worker.agents }}
            matchExpressions: [{key: agent, operator: In, values: {{ toJson . }}}]
            {{- end }}
    {{- end }}
{{- end }}
{{- end }}
