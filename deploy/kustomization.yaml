# Two replicas and a durable Redis on Kubernetes: see docs/kubernetes.md.
# This file is beside redis.conf because kustomize reads no file above its own folder.

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: gradwire

resources:
  - kubernetes/gradwire.yaml
  - kubernetes/redis.yaml

configMapGenerator:
  - name: gradwire-redis
    files: [redis.conf, with-maxmemory.sh, kubernetes/start-redis.sh]
