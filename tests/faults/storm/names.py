"""The names that call the service in a fault run. Both are admins, so that sessions can move."""

TOKENS = {"storm": "storm-0123456789", "other": "other-0123456789"}
TOKEN = TOKENS["storm"]
GRADWIRE_TOKENS = ",".join(f"{name}:{secret} admin" for name, secret in TOKENS.items())
