{{- $name := include "tenure.name" . }}
{{- /* `helm upgrade --reuse-values` from a release without these values leaves them unset. */}}
{{- $webhookPort := .Values.webhookPort | default 9443 | int }}
{{- $statusPort := .Values.statusPort | default 8080 | int }}
{{- /* The operator would fail on these settings too, but only while `helm --wait` runs into its timeout. */}}
{{- if eq $webhookPort $statusPort }}{{ fail "webhookPort and statusPort must differ" }}{{ end }}
{{- if and .Values.hostNetwork (has 10250 (list $webhookPort $statusPort)) }}
{{- fail "with hostNetwork, port 10250 is the kubelet's: choose another webhookPort or statusPort" }}
{{- end }}
{{- $start := toDate "2006" "2000" }}
{{- $lifetime := sub (mustDateModify .Values.certificateLifetime $start | unixEpoch) (unixEpoch $start) }}
{{- if or (lt $lifetime 30) (gt $lifetime 315360000) }}{{ fail "certificateLifetime must be from 30s to 87600h" }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tenure.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if .Values.hostNetwork }}
    # Two operator pods cannot share a node's ports, so an extra pod might find no node.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels: {{- include "tenure.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "tenure.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "tenure.pod" . | nindent 6 }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      affinity:
        {{- with .Values.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                # Only pods of the same revision count, or a rollout could leave both on one machine.
                matchLabelKeys: [pod-template-hash]
                labelSelector:
                  matchLabels: {{- include "tenure.selector" . | nindent 20 }}
        {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: operator
          args: [operator]
          {{- include "tenure.container" . | nindent 10 }}
          env:
            - {name: TENURE_NAMESPACE, value: {{ .Release.Namespace | quote }}}
            - {name: TENURE_WATCH_NAMESPACES, value: {{ include "tenure.namespaces" . | quote }}}
            - {name: TENURE_SHARED_ENSEMBLE, value: {{ include "tenure.sharedEnsemble" . | quote }}}
            - {name: TENURE_WEBHOOK, value: {{ $name }}-webhook}
            - {name: TENURE_WEBHOOK_PORT, value: {{ $webhookPort | quote }}}
            - {name: TENURE_STATUS_PORT, value: {{ $statusPort | quote }}}
            - {name: TENURE_IMAGE, value: {{ include "tenure.image" . | quote }}}
            - {name: TENURE_IMAGE_PULL_POLICY, value: {{ .Values.image.pullPolicy }}}
            - {name: TENURE_IMAGE_PULL_SECRETS, value: {{ include "tenure.pullSecrets" . | quote }}}
            - {name: TENURE_ZOOKEEPER_IMAGE, value: {{ .Values.zookeeper.image | quote }}}
            - {name: TENURE_CERTIFICATE_LIFETIME, value: {{ .Values.certificateLifetime | quote }}}
            - {name: TENURE_LOG_LEVEL, value: {{ .Values.log.level }}}
            - {name: TENURE_LOG_FORMAT, value: {{ .Values.log.format }}}
            # Every container has this writable folder in memory. An emptyDir would make `kubectl drain` refuse the pod.
            - {name: TMPDIR, value: /dev/shm}
          ports:
            - {name: webhook, containerPort: {{ $webhookPort }}}
            - {name: metrics, containerPort: {{ $statusPort }}}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # The API server may still send admission requests here for a moment.
            preStop: {exec: {command: [sleep, "2"]}}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tenure.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tenure.selector" . | nindent 6 }}
{{- end }}
