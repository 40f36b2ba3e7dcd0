# values.schema.json describes each value.

image:
  repository: tenure
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
zookeeper:
  image: zookeeper:3.9.4

replicas: 2
watchNamespaces: []
certificateLifetime: 8760h
crds:
  install: true
log:
  level: info
  format: text

resources:
  requests: {cpu: 50m, memory: 128Mi}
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
