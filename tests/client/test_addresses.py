"""Ways to name the service that would reach other sessions than those that were meant."""

import pytest

import gradwire


@pytest.mark.parametrize("urls", ["a:1,b:1/owners/lab", "a:1/owners/-,b:1/owners/lab/v1/"])
def test_replicas_must_have_one_owners_prefix(urls):
    with pytest.raises(gradwire.Invalid, match="the same /owners/NAME"):
        gradwire.Client(urls)


def test_their_paths_may_differ_before_it():
    with gradwire.Client("a:1/gw/owners/lab/,b:1/owners/lab/v1") as client:
        assert client.url == "http://a:1/gw/owners/lab,http://b:1/owners/lab"


@pytest.mark.parametrize("other", [{"url": "b:1"}, {"token": "another"}])
def test_minimize_ignores_no_url_or_token_beside_a_client(other):
    with gradwire.Client("a:1") as client, pytest.raises(gradwire.Invalid, match="Give either"):
        gradwire.minimize(lambda x: x @ x, [1.0], client=client, **other)
