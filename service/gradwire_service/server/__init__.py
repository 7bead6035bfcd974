"""Runs the application: the listening socket, the processes and a fast HTTP protocol."""
