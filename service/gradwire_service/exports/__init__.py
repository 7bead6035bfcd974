"""Histories as files for other programs. Each format has a module, and all of them read `Run`s."""
