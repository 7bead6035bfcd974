apiVersion: apps/v1
kind: Deployment
metadata:
  name: gradwire
spec:
  template:
    spec:
      containers:
        - name: gradwire
          env:
            - name: GRADWIRE_TLS_CERT
              value: /etc/gradwire/tls/tls.crt
            - name: GRADWIRE_TLS_KEY
              value: /etc/gradwire/tls/tls.key
          startupProbe:
            httpGet: { scheme: HTTPS }
          livenessProbe:
            httpGet: { scheme: HTTPS }
          readinessProbe:
            httpGet: { scheme: HTTPS }
          volumeMounts:
            - { name: tls, mountPath: /etc/gradwire/tls, readOnly: true }
      volumes:
        - name: tls
          secret:
            secretName: gradwire-tls
            defaultMode: 288 # 0440
