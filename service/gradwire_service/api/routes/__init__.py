"""Each route reads a request, makes one call into `sessions`, and writes the reply."""
