# Redis with a primary and two replicas. A write is safe once WAIT 1 has confirmed it. docs/redis.md explains it.
apiVersion: tenure.dev/v1alpha1
kind: LeadershipGroup
metadata:
  name: redis
spec:
  ports:
    - {name: redis, port: 6379}
  drainTimeout: 50ms  # a busy connection never falls idle, and every other client waits for it
  hooks:
    container: redis
    position: {exec: {command: [/scripts/position]}}
    promote: {exec: {command: [/scripts/promote]}}
    follow: {exec: {command: [/scripts/follow]}}
    demote: {exec: {command: [/scripts/demote]}}
  replication:
    copies: 2  # the primary and the one replica that WAIT 1 waits for
---
apiVersion: v1
kind: Secret
metadata:
  name: redis
stringData:
  password: change-me
---
# For reads. A replica's gate would forward to the primary, so this goes to the server's own port.
apiVersion: v1
kind: Service
metadata:
  name: redis-replicas
spec:
  selector:
    tenure.dev/group: redis
    tenure.dev/role: follower
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
spec:
  replicas: 3
  podManagementPolicy: Parallel
  serviceName: redis
  selector:
    matchLabels: {app: redis}
  template:
    metadata:
      labels:
        app: redis
        tenure.dev/group: redis
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: redis}
      containers:
        - name: redis
          image: docker.io/library/redis:7
          command: [/scripts/start]
          workingDir: /data
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: redis, key: password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [/scripts/ready]}
            periodSeconds: 3
            timeoutSeconds: 3
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: scripts, mountPath: /scripts}
      volumes:
        - name: scripts
          configMap: {name: redis-scripts, defaultMode: 0555}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: redis
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: redis}
