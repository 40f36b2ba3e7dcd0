# An unchanged image with no Python, of which one copy runs at a time: a Redis that holds rate limits or a cache.
# The other pods stand by with nothing started. A successor starts empty; examples/redis-replicated keeps the data.
apiVersion: tenure.dev/v1alpha1
kind: LeadershipGroup
metadata:
  name: singleton
spec:
  ports:
    - {name: redis, port: 6379}
  runOnLeader:
    - {container: redis}
---
apiVersion: v1
kind: Secret
metadata:
  name: singleton-password
stringData:
  REDISCLI_AUTH: change-me
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: singleton
spec:
  replicas: 2
  selector:
    matchLabels: {app: singleton}
  template:
    metadata:
      labels:
        app: singleton
        tenure.dev/group: singleton
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: docker.io/library/redis:7
          # Tenure puts its runner in front of `command`, so the container must have one.
          command: [redis-server, --requirepass, $(REDISCLI_AUTH), --save, ""]
          envFrom:
            - secretRef: {name: singleton-password}
          ports:
            - {name: redis, containerPort: 6379}
          # The probes are as they would be without Tenure. They apply while this pod leads.
          readinessProbe:
            exec: {command: [redis-cli, -e, ping]}
          livenessProbe:
            tcpSocket: {port: redis}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
