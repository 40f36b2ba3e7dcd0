{{- $name := include "tenure.name" . }}
{{- /* The operator would refuse it too, but only after `helm --wait` had begun. */}}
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
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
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
            - {name: TENURE_WATCH_NAMESPACES, value: {{ join "," .Values.watchNamespaces | quote }}}
            - {name: TENURE_WEBHOOK, value: {{ $name }}-webhook}
            - {name: TENURE_IMAGE, value: {{ include "tenure.image" . | quote }}}
            - {name: TENURE_IMAGE_PULL_POLICY, value: {{ .Values.image.pullPolicy }}}
            - {name: TENURE_IMAGE_PULL_SECRETS, value: {{ include "tenure.pullSecrets" . | quote }}}
            - {name: TENURE_ZOOKEEPER_IMAGE, value: {{ .Values.zookeeper.image | quote }}}
            - {name: TENURE_CERTIFICATE_LIFETIME, value: {{ .Values.certificateLifetime | quote }}}
            - {name: TENURE_LOG_LEVEL, value: {{ .Values.log.level }}}
            - {name: TENURE_LOG_FORMAT, value: {{ .Values.log.format }}}
          ports:
            - {name: webhook, containerPort: 9443}
            - {name: metrics, containerPort: 8080}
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
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 64Mi}}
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
