"""What surrounds the routes. `gate` runs the checks and keeps the records for each request."""
