"""What a route can ask for. Each gathers its input, and runs it in a transaction."""
