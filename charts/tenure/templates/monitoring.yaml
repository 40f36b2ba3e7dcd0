{{- $name := include "tenure.name" . }}
{{- $labels := merge (include "tenure.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tenure.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # Its metrics name the namespace of each group, which must not be replaced by the operator's own.
    - {port: metrics, honorLabels: true}
{{- range $label, $port := dict "group" "tenure-status" "ensemble" "metrics" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-{{ $label }}s
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  namespaceSelector: {{ with $.Values.watchNamespaces }}{matchNames: {{ toJson . }}}{{ else }}{any: true}{{ end }}
  selector:
    matchExpressions:
      - {key: tenure.dev/{{ $label }}, operator: Exists}
  podMetricsEndpoints:
    - port: {{ $port }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_tenure_dev_{{ $label }}], targetLabel: {{ $label }}}
{{- end }}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  tenure.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
