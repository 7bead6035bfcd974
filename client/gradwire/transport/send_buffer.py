"""How much of an upload may be in the network at once, while a download runs beside it.

Left alone, TCP fills the queue in front of a slow link. The download's acknowledgements then wait
in that queue, and the download runs at a fraction of the link's rate.
"""

import sys

_QUEUED_SECONDS = 0.01
_SMALLEST = 16 << 10
_LARGEST = 208 << 10  # By default, Linux cuts a larger request down to this.


def send_buffer_for(bytes_per_second: float, round_trip: float) -> int | None:
    """A value for SO_SNDBUF, or None to leave it to the system.

    Linux doubles the value. So a rate that was measured too low still lets the next upload go
    faster, which other systems would not.
    """
    nbytes = max(_SMALLEST, round(bytes_per_second * (round_trip + _QUEUED_SECONDS)))
    return nbytes if sys.platform == "linux" and nbytes <= _LARGEST else None
