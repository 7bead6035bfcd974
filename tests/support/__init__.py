"""The real programs that tests run against: how to find, start and stop them."""
