"""HTTP: thin routes over `sessions`, and the access checks, limits and metrics around them."""
