"""Where the `gradwire` command starts."""

import sys

from gradwire_service.server import hangups


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        hangups.hold()  # Before the imports, which take a while.
    from gradwire_service import cli

    cli.main()


if __name__ == "__main__":
    main()
