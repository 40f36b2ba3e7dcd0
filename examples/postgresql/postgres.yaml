# PostgreSQL with a primary and two synchronous standbys. docs/postgresql.md explains it.
apiVersion: tenure.dev/v1alpha1
kind: LeadershipGroup
metadata:
  name: postgres
spec:
  ports:
    - {name: postgres, port: 5432}
  drainTimeout: 200ms  # a busy connection never falls idle, and every other client waits for it
  hooks:
    container: postgres
    position: {exec: {command: [/scripts/position]}}
    promote: {exec: {command: [/scripts/promote]}, timeout: 2m}
    follow: {exec: {command: [/scripts/follow]}, timeout: 6h}  # it may copy the whole database
    demote: {exec: {command: [/scripts/demote]}, timeout: 2m}
  replication:
    copies: 2  # the primary and the one standby that a commit waits for
---
apiVersion: v1
kind: Secret
metadata:
  name: postgres
stringData:
  password: change-me
---
# For reads. A standby's gate would forward to the primary, so this goes to the server's own port.
apiVersion: v1
kind: Service
metadata:
  name: postgres-replicas
spec:
  selector:
    tenure.dev/group: postgres
    tenure.dev/role: follower
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  replicas: 3
  podManagementPolicy: Parallel
  serviceName: postgres
  selector:
    matchLabels: {app: postgres}
  template:
    metadata:
      labels:
        app: postgres
        tenure.dev/group: postgres
    spec:
      # initdb needs a user that has a name, and "nobody" has this number in every image.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: postgres}
      containers:
        - name: postgres
          image: docker.io/library/postgres:17
          command: [/scripts/start]
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
            - {name: PGHOST, value: /var/run/postgresql}
            - {name: PGUSER, value: postgres}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: postgres, key: password}
          ports:
            - {name: postgres, containerPort: 5432}
          readinessProbe:
            exec: {command: [/scripts/probe, ready]}
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            exec: {command: [/scripts/probe, live]}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: run, mountPath: /var/run/postgresql}
            - {name: scripts, mountPath: /scripts}
      volumes:
        - {name: run, emptyDir: {}}
        - name: scripts
          configMap: {name: postgres-scripts, defaultMode: 0555}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: postgres
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: postgres}
