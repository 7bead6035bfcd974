# Four replicas on a durable Redis Cluster of four nodes: docker compose -f deploy/cluster.yml up

name: gradwire-cluster

# Compose reads the .env beside this file. Through an include, it reads the repository's too.
include:
  - path: cluster-services.yml
    project_directory: ..
