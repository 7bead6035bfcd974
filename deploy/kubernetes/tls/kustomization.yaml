# Serves HTTPS with the certificate in the Secret gradwire-tls: see docs/kubernetes.md.

apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: deployment.yaml
  - target: { kind: Service, name: gradwire }
    # Some ingresses and meshes take a port's protocol from this field, or else from its name.
    patch: '[{ "op": "add", "path": "/spec/ports/0/appProtocol", "value": "https" }]'
