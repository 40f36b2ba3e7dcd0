{{- define "tenure.name" -}}
{{- if contains "tenure" .Release.Name }}{{ .Release.Name }}{{ else }}{{ printf "%s-tenure" .Release.Name | trunc 53 | trimSuffix "-" }}{{ end -}}
{{- end }}

{{- define "tenure.selector" -}}
app.kubernetes.io/name: tenure
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "tenure.labels" -}}
app.kubernetes.io/name: tenure
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "tenure.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{- /* A long number in a values file would otherwise print as 2.0260101e+07. */ -}}
{{ .Values.image.repository }}:{{ if kindIs "string" $tag }}{{ $tag }}{{ else }}{{ int64 $tag }}{{ end }}
{{- end }}

{{- define "tenure.pullSecrets" -}}
{{- $names := list }}
{{- range .Values.imagePullSecrets }}
{{- if kindIs "string" . }}{{ $names = append $names . }}{{ else }}{{ $names = append $names .name }}{{ end }}
{{- end }}
{{- join "," $names }}
{{- end }}

{{/* The shared Ensemble's spec as JSON, or nothing. `--reuse-values` from an older release leaves the value unset. */}}
{{- define "tenure.sharedEnsemble" -}}
{{- with .Values.sharedEnsemble }}{{ if .enabled }}{{ toJson (.spec | default dict) }}{{ end }}{{ end }}
{{- end }}

{{/* The namespaces to serve, separated by commas. The shared Ensemble's is among them for as long as it exists. */}}
{{- define "tenure.namespaces" -}}
{{- with $listed := .Values.watchNamespaces }}
{{- $shared := include "tenure.sharedEnsemble" $ }}
{{- if and (not $shared) ($.Capabilities.APIVersions.Has "tenure.dev/v1alpha1/Ensemble") }}
{{- $shared = lookup "tenure.dev/v1alpha1" "Ensemble" $.Release.Namespace "shared" }}
{{- end }}
{{- if $shared }}{{ $listed = append $listed $.Release.Namespace }}{{ end }}
{{- join "," (uniq $listed) }}
{{- end }}
{{- end }}

{{/* What the operator's pod and the uninstall Job's have in common. */}}
{{- define "tenure.pod" -}}
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with include "tenure.pullSecrets" . }}
imagePullSecrets:
  {{- range splitList "," . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "priorityClassName" }}
{{- with get $.Values $field }}
{{ toYaml (dict $field .) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "tenure.container" -}}
image: {{ include "tenure.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{- toYaml .Values.resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Gives a service account .rules in each of .namespaces, or in all if that is empty. */}}
{{- define "tenure.grant" -}}
{{- $root := .root }}
{{- range $namespace := .namespaces | default (list "") }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- $metadata := dict "name" $.name "labels" (include "tenure.labels" $root | fromYaml) }}
{{- with $namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
{{- with $.annotations }}{{ $_ := set $metadata "annotations" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- $.rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $.name }}, namespace: {{ $root.Release.Namespace | quote }}}
{{- end }}
{{- end }}
