{{- define "catherd.labels" -}}
app.kubernetes.io/name: catherd
app.kubernetes.io/instance: {{ .root.Release.Name }}
app.kubernetes.io/component: {{ .part }}
{{- end }}

{{/* A pod's spec, from `root`, `args`, and the `port` of its probes if it has any. */}}
{{- define "catherd.pod" -}}
{{- $values := .root.Values -}}
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: 75
securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
containers:
  - name: catherd
    image: {{ required "set `image` to the image of your team" $values.image | quote }}
    args: {{ toJson .args }}
    env:
      - {name: CATHERD_SECRETS, value: /secrets}
      {{- range $name, $value := $values.env }}
      - {name: {{ $name | quote }}, value: {{ $value | quote }}}
      {{- end }}
    resources: {{ toJson $values.resources }}
    securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
    volumeMounts:
      - {name: secrets, mountPath: /secrets, readOnly: true}
      - {name: uploads, mountPath: /uploads}
    {{- with .port }}
    ports: [{name: http, containerPort: {{ . }}}]
    startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 60}
    livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5, failureThreshold: 6}
    readinessProbe: {httpGet: {path: /ready, port: http}, timeoutSeconds: 5, periodSeconds: 5}
    {{- end }}
volumes:
  - {name: secrets, secret: {secretName: {{ $values.secret | quote }}}}
  {{- if $values.uploadsClaim }}
  - {name: uploads, persistentVolumeClaim: {claimName: {{ $values.uploadsClaim | quote }}}}
  {{- else }}
  - {name: uploads, emptyDir: {}}
  {{- end }}
{{- end }}

{{/* A Deployment, from the same, `part`, and `replicas` unless an autoscaler sets them. */}}
{{- define "catherd.deployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .root.Release.Name }}-{{ .part }}
spec:
  {{- if hasKey . "replicas" }}
  replicas: {{ .replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "catherd.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "catherd.labels" . | nindent 8 }}
    spec: {{- include "catherd.pod" . | nindent 6 }}
{{- end }}
