"""The library's way to do each job that Gradwire does with code of its own."""
