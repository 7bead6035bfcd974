# The service. It needs the Secrets gradwire-tokens and gradwire-redis, and cannot start without.

apiVersion: apps/v1
kind: Deployment
metadata:
  name: gradwire
  labels: { app.kubernetes.io/name: gradwire }
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  minReadySeconds: 5
  selector:
    matchLabels: { app.kubernetes.io/name: gradwire }
  template:
    metadata:
      labels: { app.kubernetes.io/name: gradwire }
    spec:
      # 5 s of preStop, up to 25 s for requests under way, and time to close the store.
      terminationGracePeriodSeconds: 45
      # With links, the Service below would set GRADWIRE_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: gradwire }
      containers:
        - name: gradwire
          # Build it from the Dockerfile, and name your own registry in an overlay.
          image: gradwire:0.2.0
          args: [serve]
          ports:
            - { name: http, containerPort: 8000 }
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: gradwire-redis, key: password }
            - name: GRADWIRE_REDIS
              value: redis://:$(REDIS_PASSWORD)@gradwire-redis:6379
            - name: GRADWIRE_TOKENS_FILE
              value: /etc/gradwire/tokens/tokens
            # Above the 600 s for which some load balancers keep an idle connection.
            - name: GRADWIRE_KEEP_ALIVE_SECONDS
              value: "620"
            - name: TMPDIR
              value: /tmp
            # For plug-ins' kernels. GRADWIRE_KERNEL_CACHE would hide those built into the image.
            - name: XDG_CACHE_HOME
              value: /var/cache/gradwire
          # The service sizes its caches from the memory limit, and fills them, so request it all.
          # There is no CPU limit, since throttling one step delays every worker of its round.
          resources:
            requests: { cpu: "1", memory: 2Gi, ephemeral-storage: 1Gi }
            limits: { memory: 2Gi, ephemeral-storage: 10Gi }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          # It does not ask the store, since a restart would not bring Redis back. Parsing a large
          # body can hold the process for seconds.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            # New connections still arrive until every node has heard that this pod is stopping.
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            # The whole folder: a subPath would never see a change to the Secret.
            - { name: tokens, mountPath: /etc/gradwire/tokens, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            - { name: cache, mountPath: /var/cache/gradwire }
      volumes:
        - name: tokens
          secret:
            secretName: gradwire-tokens
            items: [{ key: tokens, path: tokens }]
            defaultMode: 288 # 0440
        # On disk, since checkpoints pass through it to spare the memory.
        - name: tmp
          emptyDir: { sizeLimit: 9Gi }
        - name: cache
          emptyDir: { sizeLimit: 256Mi }
---
apiVersion: v1
kind: Service
metadata:
  name: gradwire
  labels: { app.kubernetes.io/name: gradwire }
spec:
  selector: { app.kubernetes.io/name: gradwire }
  ports:
    - { name: http, port: 8000, targetPort: http }
  # Any replica serves any session, but the one that served it last has it in memory.
  sessionAffinity: ClientIP
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gradwire
  labels: { app.kubernetes.io/name: gradwire }
spec:
  maxUnavailable: 1
  # No replica is ready while Redis is down, and that must not block draining a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: gradwire }
