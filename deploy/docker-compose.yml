# Two replicas behind nginx, on one durable Redis: docker compose -f deploy/docker-compose.yml up

name: gradwire-replicated

# Compose reads the .env beside this file. Through an include, it reads the repository's too.
include:
  - path: replicas.yml
    project_directory: ..
