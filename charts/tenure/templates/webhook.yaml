{{- /* Not a namespaceSelector: AKS edits that field and becomes its owner, so the next `helm upgrade` would conflict. */}}
{{- define "tenure.watchedOnly" -}}
{{- with include "tenure.namespaces" . -}}
matchConditions:
  - name: watched-namespaces
    expression: {{ printf "request.namespace in %s" (splitList "," . | toJson) | quote }}
{{- end }}
{{- end }}
{{- $name := printf "%s-webhook" (include "tenure.name" .) }}
{{- /* The operator fills in the Secret and caBundle, so that the chart renders the same bytes each time. */}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tenure.labels" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tenure.labels" . | nindent 4 }}
spec:
  selector: {{- include "tenure.selector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels: {{- include "tenure.labels" . | nindent 4 }}
webhooks:
  - name: inject.tenure.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 5
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, path: /inject, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: tenure.dev/group, operator: Exists}
    {{- include "tenure.watchedOnly" . | nindent 4 }}
  # Warns whoever deletes a group whose pods still run. It never holds up the deletion.
  - name: warn-of-deletion.tenure.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, path: /warn-of-deletion, port: 443}
    rules:
      - {apiGroups: [tenure.dev], apiVersions: ["*"], resources: [leadershipgroups], operations: [DELETE], scope: Namespaced}
    {{- include "tenure.watchedOnly" . | nindent 4 }}
  # These refuse the deletion of an Ensemble in use, or warn that its finalizer will delay it.
  {{- $foreground := "has(request.options.propagationPolicy) && request.options.propagationPolicy == 'Foreground'" }}
  {{- range $handler, $condition := dict "guard-ensemble" (printf "!(%s)" $foreground) "guard-ensemble-cascade" $foreground }}
  - name: {{ $handler }}.tenure.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}, path: /{{ $handler }}, port: 443}
    rules:
      - {apiGroups: [tenure.dev], apiVersions: ["*"], resources: [ensembles], operations: [DELETE], scope: Namespaced}
    {{- include "tenure.watchedOnly" $ | default "matchConditions:" | nindent 4 }}
      - name: propagation
        expression: {{ quote $condition }}
  {{- end }}
