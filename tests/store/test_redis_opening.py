"""URLs, logins, TLS, and the servers that are refused at the start."""

import ssl
import tempfile
from urllib.parse import urlencode

import pytest

from gradwire.protocol.errors import GradwireError
from gradwire_service.store import journal_at
from gradwire_service.store.redis.url import parse
from tests.store.records import (
    KEY,
    LISTING,
    event,
    fetch,
    free_bytes,
    next_news,
    noise,
    stage,
    start,
)
from tests.support.ports import free_port
from tests.support.redis_relay import Relay
from tests.support.redis_servers import (
    Cluster,
    RedisServer,
    SentinelGroup,
    make_certificate,
    make_certificate_without_key_ids,
)

pytestmark = pytest.mark.anyio

PASSWORD = "s3cret/@#?:,%"
GROUPS = [pytest.param(group, marks=pytest.mark.slow) for group in (SentinelGroup, Cluster)]


async def refusal(connect, url):
    with pytest.raises(GradwireError) as caught:
        await connect(url)
    assert "s3cret" not in caught.value.detail and "\n" not in caught.value.detail
    return caught.value.detail


async def use_fully(connect, url):
    journal, other = await connect(url), await connect(url)
    assert "s3cret" not in journal.description
    await start(journal)
    chunks = await stage(journal, a=noise(1 << 20), b=b"b")
    assert await journal.append(KEY, event(1, chunks=chunks), LISTING, wake=True)
    assert await next_news(other) == KEY
    assert await fetch(other, chunks) == noise(1 << 20) + b"b"


@pytest.mark.parametrize(
    ("url", "addresses", "service", "db"),
    [
        ("redis://", [("localhost", 6379)], "", 0),
        (" REDIS://u:p@[::1]:7000/3\r\n", [("::1", 7000)], "", 3),
        ("rediss://cache?db=2", [("cache", 6379)], "", 2),
        ("unix://:p@/run/my%20redis.sock?db=1", [("/run/my redis.sock", 0)], "", 1),
        ("redis+sentinel://:p@a,b:1/main/4", [("a", 26379), ("b", 1)], "main", 4),
        ("rediss+cluster://a:1,b/", [("a", 1), ("b", 6379)], "", 0),
    ],
)
def test_urls(url, addresses, service, db):
    parsed = parse(url)
    assert (parsed.addresses, parsed.service, parsed.db) == (addresses, service, db)


def test_a_login_before_the_host_overrides_the_query_and_each_is_decoded_once():
    options = parse("redis://:a%2520@host/1?password=b&username=c%2520&db=2&db=3").options
    assert options == {"password": "a%20", "username": "c%20", "db": 2}


@pytest.mark.parametrize(
    ("query", "is_checked"),
    [("", True), ("ssl_check_hostname=true", True), ("ssl_check_hostname=False", False)],
)
def test_the_chain_is_checked_even_where_the_host_name_is_not(query, is_checked):
    context = parse(f"rediss://host?{query}").ssl_context
    assert (context.check_hostname, context.verify_mode) == (is_checked, ssl.CERT_REQUIRED)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3cret@localhost:6379", "must start with"),
        ("redis://:s3cret", "cannot be read"),
        ("redis://host/s3cret", "cannot be read"),
        ("redis://:1/s3cret@host", "percent-encode"),
        ("redis://:1?s3cret@host", "percent-encode"),
        ("redis://host?s3cret=1", "unknown option"),
        ("redis://host?ssl_ca_certs=ca.pem", "rediss"),
        ("rediss://host?ssl_keyfile=key.pem", "ssl_certfile"),
        ("redis://host?socket_timeout=0", "above 0"),
        ("redis://host?maxmemory=1gb", "cannot be read"),
        ("redis://host?maxmemory=-1", "in bytes"),
        ("redis://a,b", "several hosts"),
        ("redis+sentinel://:s3cret@a", "name the service"),
        ("redis+cluster://a/1", "only database 0"),
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(url, cause, tmp_path):
    with pytest.raises(GradwireError, match=cause) as caught:
        journal_at(url, tmp_path)
    assert "s3cret" not in caught.value.detail


@pytest.mark.parametrize("url", ["redis://{}", "redis+sentinel://{}/main", "redis+cluster://{}"])
async def test_an_unreachable_server_is_named(connect, url):
    host = f"127.0.0.1:{free_port()}"
    detail = await refusal(connect, url.format(f":s3cret@{host}"))
    assert detail.startswith(f"Cannot reach Redis at {url.format(host)}: ")
    assert len(detail) < 250


@pytest.mark.parametrize("kind", [RedisServer, *GROUPS])
async def test_tls_with_a_password(connect, tmp_path, kind):
    with kind(password=PASSWORD, tls=make_certificate(tmp_path)) as servers:
        await use_fully(connect, servers.url)
        for wrong in (servers.url.replace("s3cret", "s3cret2", n) for n in (1, 2)):
            assert "refused the login" in await refusal(connect, wrong)
        assert "certificate verify failed" in await refusal(connect, servers.url.split("?")[0])
        lost_file = servers.url.replace("redis.crt", "lost.crt")
        assert "ssl_ca_certs" in await refusal(connect, lost_file)


@pytest.mark.parametrize("kind", [RedisServer, *GROUPS])
async def test_a_certificate_with_no_authority_key_identifier(connect, tmp_path, monkeypatch, kind):
    def as_in_python_3_13(*args, **options):
        context = create_default_context(*args, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    create_default_context = ssl.create_default_context
    with kind(tls=make_certificate_without_key_ids(tmp_path)) as servers:
        monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
        url = servers.url.replace("redis.crt", "authority.crt")
        await use_fully(connect, url)
        assert "certificate verify failed" in await refusal(connect, url.split("?")[0])


async def test_a_client_certificate(connect, tmp_path):
    tls = make_certificate(tmp_path)
    with RedisServer(tls=tls) as server:
        server.client().config_set("tls-auth-clients", "yes")
        assert "Cannot reach" in await refusal(connect, server.url)
        files = urlencode({"ssl_certfile": tls, "ssl_keyfile": tls.with_suffix(".key")})
        await use_fully(connect, f"{server.url}&{files}")


async def test_a_user_with_only_the_documented_rights(connect):
    rights = "~gradwire:* &gradwire:* +@all -@dangerous +info"
    with RedisServer(password="other", config=f"user app on >s3cret {rights}") as server:
        await use_fully(connect, f"redis://app:s3cret@127.0.0.1:{server.port}")
        assert "refused the login" in await refusal(connect, f"redis://127.0.0.1:{server.port}")


async def test_a_unix_socket(connect):
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer("--unixsocket", f"{folder}/redis", password="s3cret"),
    ):
        await use_fully(connect, f"unix://:s3cret@{folder}/redis")


async def test_databases_are_kept_apart(connect):
    with RedisServer() as server:
        bystander = await connect(server.url)
        await use_fully(connect, f"{server.url}/3")
        assert await bystander.count() == 0
        assert bystander.news.empty()


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl"])
async def test_a_server_that_may_evict_is_refused(connect, policy):
    with RedisServer("--maxmemory-policy", policy, "--rename-command", "CONFIG", "") as server:
        detail = await refusal(connect, server.url)
    assert policy in detail and "set maxmemory-policy to noeviction" in detail


async def test_a_policy_that_info_leaves_out_is_asked_for(connect):
    with RedisServer() as server, Relay(server, hidden=["maxmemory_policy"]) as relay:
        await use_fully(connect, relay.url)
        server.client().config_set("maxmemory-policy", "volatile-lru")
        for url in (relay.url, f"{relay.url}?maxmemory_policy=noeviction"):
            assert "volatile-lru" in await refusal(connect, url)


async def test_a_policy_that_cannot_be_learned_must_be_stated(connect):
    with (
        RedisServer("--rename-command", "CONFIG", "") as server,
        Relay(server, hidden=["maxmemory_policy"]) as relay,
    ):
        assert "?maxmemory_policy=noeviction" in await refusal(connect, relay.url)
        assert "allkeys-lru" in await refusal(connect, f"{relay.url}?maxmemory_policy=allkeys-lru")
        await use_fully(connect, f"{relay.url}?maxmemory_policy=noeviction")


@pytest.mark.parametrize(
    ("hidden", "refused", "query", "is_known"),
    [
        ("used_memory", "CONFIG", "", True),
        ("used_memory", "MEMORY", "", False),
        ("maxmemory", "MEMORY", "", True),
        ("maxmemory", "CONFIG", "", False),
        ("maxmemory", "CONFIG", f"?maxmemory={64 << 20}", True),
        ("redis_version", "CONFIG", "", True),
    ],
)
async def test_room_is_learned_in_other_ways_where_info_leaves_it_out(
    connect, hidden, refused, query, is_known
):
    with (
        RedisServer("--maxmemory", "64mb", "--rename-command", refused, "") as server,
        Relay(server, hidden=[hidden]) as relay,
    ):
        room = await free_bytes(await connect(relay.url + query))
    assert 60 << 20 < room < 64 << 20 if is_known else room is None


async def test_a_server_of_another_kind_than_the_url_says_is_refused(connect):
    with RedisServer("--cluster-enabled", "yes", "--cluster-port", free_port()) as server:
        assert "redis+cluster://" in await refusal(connect, server.url)
        unformed = server.url.replace("redis", "redis+cluster")
        assert "0 of 16384 slots" in await refusal(connect, unformed)
    with RedisServer("--sentinel") as server:
        assert "redis+sentinel://" in await refusal(connect, server.url)
        unknown = server.url.replace("redis", "redis+sentinel") + "/typo"
        assert "primary named 'typo'" in await refusal(connect, unknown)
    with RedisServer() as server, RedisServer("--replicaof", "127.0.0.1", server.port) as replica:
        assert "replica" in await refusal(connect, replica.url)
        cluster_url = server.url.replace("redis", "redis+cluster")
        assert "Cluster mode is not enabled" in await refusal(connect, cluster_url)
