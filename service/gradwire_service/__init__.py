"""The Gradwire service."""
