"""Stands in for `gradwire serve`: the same application, on uvicorn's own HTTP protocol.

python -m benchmarks.plumbing.stock_uvicorn serve --port PORT --redis URL
"""

import argparse
import gc
import os

import uvicorn

from gradwire_service.asgi import create_app


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--redis", required=True)
    flags = parser.parse_args()
    os.environ["GRADWIRE_REDIS"] = flags.redis
    app = create_app()
    gc.freeze()  # `gradwire serve` does this too, and it is no merit of its protocol.
    uvicorn.run(
        app,
        port=flags.port,
        http="httptools",
        loop="uvloop",
        ws="none",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=600,  # The connection is idle during the other contenders' turns.
    )


if __name__ == "__main__":
    main()
