# For openapi-python-client, which leaves out bodies of a type that it does not know.
content_type_overrides:
  application/x-safetensors: application/octet-stream
post_hooks: []
