{{- define "tenure.rules" -}}
- apiGroups: [tenure.dev]
  resources: [leadershipgroups]
  verbs: [get, list, watch, patch]
- apiGroups: [tenure.dev]
  resources: [ensembles]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [tenure.dev]
  resources: [leadershipgroups/status, ensembles/status]
  verbs: [update]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, patch, delete]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, list, watch, patch, delete]
- apiGroups: [""]
  resources: [services, endpoints]
  verbs: [get, list, watch, create, patch, delete]
# OpenShift lets only those who may delete an object change its owner, as adopting a restored one does.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [create, list]
# The operator fits the resources of agents and ensembles to a namespace's limits.
- apiGroups: [""]
  resources: [limitranges, resourcequotas]
  verbs: [get, list, watch]
- apiGroups: [apps]
  resources: [statefulsets]
  verbs: [get, list, watch, create, patch, delete]
# These say which revision of a rolling update is the new one.
- apiGroups: [apps]
  resources: [replicasets, controllerrevisions]
  verbs: [get, list, watch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [get, list, watch, create, patch, delete]
# OpenShift lets only those with these rights put pod addresses into an EndpointSlice or Endpoints.
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices/restricted]
  verbs: [create]
- apiGroups: [""]
  resources: [endpoints/restricted]
  verbs: [create]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
{{- end }}
{{- $name := include "tenure.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tenure.labels" . | nindent 4 }}
{{ include "tenure.grant" (dict "root" . "namespaces" (include "tenure.namespaces" . | splitList "," | compact) "name" $name "rules" (include "tenure.rules" .)) }}
{{- /* The labels of Nodes are for a group's preferNodes, and those of Namespaces for an Ensemble's allowedNamespaces. */}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-labels
  labels: {{- include "tenure.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-labels
  labels: {{- include "tenure.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-labels}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- /* The operator writes its certificate into the webhook's Secret and configuration, and into no others. */}}
{{- range $kind, $rule := dict "Role" (list "" "secrets") "ClusterRole" (list "admissionregistration.k8s.io" "mutatingwebhookconfigurations") }}
{{- $metadata := dict "name" (printf "%s-webhook" $name) "labels" (include "tenure.labels" $ | fromYaml) }}
{{- if eq $kind "Role" }}{{ $_ := set $metadata "namespace" $.Release.Namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [{{ index $rule 0 | quote }}]
    resources: [{{ index $rule 1 }}]
    resourceNames: [{{ $name }}-webhook]
    verbs: [get, patch]
  {{- if eq $kind "Role" }}
  # During a rollout, the operator's other pods may be of another release or have other settings.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  {{- end }}
  {{- if and (eq $kind "ClusterRole") $.Values.watchNamespaces }}
  # Deleting a namespace removes the operator's Role before the operator can remove its finalizers.
  - apiGroups: [tenure.dev]
    resources: [leadershipgroups, ensembles]
    verbs: [get, list, watch, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}-webhook}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- /* Whoever may view or edit a namespace may do the same to its groups. */}}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-{{ $role }}
  labels:
    {{- include "tenure.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [tenure.dev]
    resources: [leadershipgroups, ensembles]
    verbs: [{{ $verbs }}]
{{- end }}
