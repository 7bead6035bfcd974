# One durable Redis. It needs the Secret gradwire-redis, and cannot start without.

apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gradwire-redis
  labels: { app.kubernetes.io/name: gradwire-redis }
spec:
  # A second one would be another store, and no standby.
  replicas: 1
  serviceName: gradwire-redis
  selector:
    matchLabels: { app.kubernetes.io/name: gradwire-redis }
  template:
    metadata:
      labels: { app.kubernetes.io/name: gradwire-redis }
    spec:
      terminationGracePeriodSeconds: 60
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: redis
          image: redis:8
          command: [sh, /etc/redis/start-redis.sh, /etc/redis/redis.conf, --dir, /data]
          ports:
            - { name: redis, containerPort: 6379 }
          env:
            # redis-cli reads this name, so the probes log in too.
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: { name: gradwire-redis, key: password }
            - name: MEMORY_LIMIT
              valueFrom:
                resourceFieldRef: { resource: limits.memory }
            # Keep freed memory for the next gradient: see docs/stores.md.
            - name: JE_MALLOC_CONF
              value: dirty_decay_ms:-1,lg_extent_max_active_fit:32
          # start-redis.sh sets maxmemory from the limit.
          resources:
            requests: { cpu: 500m, memory: 4Gi }
            limits: { memory: 4Gi }
          # With -e, this fails until Redis has loaded its data, for which it gets half an hour.
          startupProbe:
            exec: { command: [redis-cli, -e, ping] }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          livenessProbe:
            exec: { command: [redis-cli, -e, ping] }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            exec: { command: [redis-cli, -e, ping] }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/redis, readOnly: true }
            - { name: data, mountPath: /data }
      volumes:
        - name: config
          configMap: { name: gradwire-redis }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        # The append-only file reaches three times maxmemory. Its rewrite takes maxmemory again,
        # and steps go on meanwhile.
        resources:
          requests: { storage: 20Gi }
---
# Not headless: callers would have to wait for DNS after each restart.
apiVersion: v1
kind: Service
metadata:
  name: gradwire-redis
  labels: { app.kubernetes.io/name: gradwire-redis }
spec:
  selector: { app.kubernetes.io/name: gradwire-redis }
  ports:
    - { name: redis, port: 6379, targetPort: redis }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gradwire-redis
  labels: { app.kubernetes.io/name: gradwire-redis }
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: gradwire-redis }
  # With no egress rule, Redis can call nobody.
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: gradwire }
      ports:
        - { protocol: TCP, port: 6379 }
