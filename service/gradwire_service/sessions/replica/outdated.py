class Outdated(Exception):
    """Another replica has committed, so the copy must catch up before it tries again."""
