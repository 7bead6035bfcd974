"""The image's health check: ask the service that the GRADWIRE_* variables describe for /readyz.

It runs every few seconds, so it imports only the standard library.
"""

import http.client
import os
import ssl
import sys

_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}


def is_ready() -> bool:
    host, port = os.environ.get("GRADWIRE_HOST", ""), os.environ.get("GRADWIRE_PORT", "")
    # Kubernetes and Docker links may have put a URL in GRADWIRE_PORT.
    address = _LOOPBACK.get(host, host), int(port) if port.isdecimal() else 8000
    connection = http.client.HTTPConnection(*address)
    if os.environ.get("GRADWIRE_TLS_CERT"):
        # The certificate names the service's public host, and this request holds no secret.
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(*address, context=trusting)
    connection.request("GET", "/readyz")
    return connection.getresponse().status == 200


if __name__ == "__main__":
    sys.exit(not is_ready())
