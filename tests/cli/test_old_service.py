"""The commands against a service that answers as release 0.1.0 did."""

import json

import pytest

from gradwire import Invalid
from gradwire.protocol.errors import PROBLEM_TYPE
from tests.support.proxy import Proxy

NEWER = {"tags", "last_loss", "stepped_at", "round_began_at", "history_step", "thinned"}
NEWER |= {"bytes_in", "bytes_out", "caller_lr", "takes_lr", "not_finite", "metrics"}
NEWER |= {"lr_is_unused"}


def as_first_release(exchange):
    if "/history?" in exchange.path:
        refusal = Invalid("This route takes no query string.")
        body = json.dumps(refusal.to_problem()).encode()
        return exchange.reply(refusal.status, {"Content-Type": PROBLEM_TYPE}, body)
    status, headers, body = exchange.forward()
    older = json.loads(body, object_hook=lambda d: {k: d[k] for k in d if k not in NEWER})
    return exchange.reply(status, headers, json.dumps(older).encode())


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["show"], "0.75"),
        (["watch", "--until-step", 3], "step 3  loss 1  metric 0.75"),
        (["history"], "staleness\n1,"),
        (["history", "--first", 3, "--points", 10], "staleness\n3,"),
        (["list"], "2,003"),
    ],
)
def test_it_still_works(gradwire, service, trained, arguments, shown):
    with Proxy(service.port) as proxy:
        proxy.choose = lambda _: as_first_release
        outcome = gradwire(*arguments, *[trained.id] * (arguments != ["list"]), "--url", proxy.url)
    assert outcome.code == 0 and shown in outcome.out
