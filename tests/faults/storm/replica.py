"""`gradwire`, with a snapshot every few steps so that faults meet them. It prints each one."""

from gradwire_service.cli import main
from gradwire_service.sessions.replica import hot_copy

if __name__ == "__main__":
    rebase = hot_copy.HotCopy.rebase

    def rebase_aloud(copy, snapshot):
        print("Took a snapshot.")
        rebase(copy, snapshot)

    hot_copy.HotCopy.rebase, hot_copy._FEWEST_EVENTS = rebase_aloud, 10
    main()
