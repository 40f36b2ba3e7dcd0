{{- /* Runs once the operator and its rights are gone, so that nothing puts a finalizer back. */}}
{{- $name := printf "%s-uninstall" (include "tenure.name" .) }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $first := merge (dict "helm.sh/hook-weight" "-1") $hook }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tenure.labels" . | nindent 4 }}
  annotations: {{- toYaml $first | nindent 4 }}
{{ include "tenure.grant" (dict "root" . "namespaces" (list) "name" $name "annotations" $first "rules" "- {apiGroups: [tenure.dev], resources: [leadershipgroups, ensembles], verbs: [list, patch]}") }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tenure.labels" . | nindent 4 }}
  annotations: {{- toYaml $hook | nindent 4 }}
spec:
  backoffLimit: 3
  activeDeadlineSeconds: 240
  template:
    # A service mesh's proxy would keep running after the work is done, and the Job would never complete.
    metadata:
      labels: {{- merge (dict "sidecar.istio.io/inject" "false") .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- merge (dict "linkerd.io/inject" "disabled") .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      {{- include "tenure.pod" . | nindent 6 }}
      containers:
        - name: remove-finalizers
          command: [python3, -m, tenure.controller.uninstall]
          {{- include "tenure.container" . | nindent 10 }}
