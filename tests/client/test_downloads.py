"""A checkpoint is saved only once all of it has come."""

import pytest

from gradwire import Client, Unreachable
from tests.support.proxy import Proxy


def end_early(kept):
    """A fault: a reply that ends with its connection, as in HTTP/1.0, and ends too soon."""

    def fault(exchange):
        _, _, body = exchange.forward()
        exchange.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + body[:kept])
        exchange.hang_up()

    return fault


@pytest.mark.parametrize("kept", [0, 4, 100, -1], ids=["nothing", "length", "header", "data"])
def test_a_checkpoint_that_a_proxy_cuts_short_is_never_kept(service, client, tmp_path, kept):
    session, file = client.create([1.0, 2.0]), tmp_path / "run.safetensors"
    whole = session.checkpoint()
    with Proxy(service.port) as proxy:
        with Client(proxy.url) as patient:
            proxy.once(end_early(kept), "/checkpoint")
            assert patient.session(session.id).checkpoint() == whole
            proxy.once(end_early(kept), "/checkpoint")
            patient.session(session.id).save(file)
        with Client(proxy.url, patience=0) as hasty, pytest.raises(Unreachable, match="cut short"):
            proxy.once(end_early(kept), "/checkpoint")
            hasty.session(session.id).save(file)
    assert file.read_bytes() == whole
