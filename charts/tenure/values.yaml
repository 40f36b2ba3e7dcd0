# values.schema.json describes each value.

image:
  repository: docker.io/library/tenure
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
zookeeper:
  image: docker.io/library/zookeeper:3.9.4

replicas: 2
watchNamespaces: []
sharedEnsemble:
  enabled: false
  spec: {}
certificateLifetime: 8760h
crds:
  install: true
log:
  level: info
  format: text

webhookPort: 9443
statusPort: 8080
hostNetwork: false

resources:
  requests: {cpu: 200m, memory: 128Mi}
  limits: {cpu: "1", memory: 512Mi}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}

monitoring:
  podMonitor: false
  rules: false
  dashboard: false
  labels: {}
