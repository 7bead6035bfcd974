"""`gradwire demo`: a small model, trained end to end with nothing else installed."""

from gradwire_service.cli.demo.command import demo

__all__ = ["demo"]
