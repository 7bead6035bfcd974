"""The Python client of Gradwire, an optimizer as a service."""
