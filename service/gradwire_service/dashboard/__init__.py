"""The dashboard and the API's page. Both are static: their data comes from the public routes."""

from gradwire_service.dashboard.routes import router

__all__ = ["router"]
