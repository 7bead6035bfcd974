"""The JavaScript client, installed from its tarball, in Node and in a page of another origin."""

import json
import re

import numpy as np
import pytest

from gradwire import Invalid, __version__
from gradwire.protocol.errors import PROBLEM_TYPE
from tests.javascript.runtimes import HERE, PACKAGE, TOKEN, cases_in, in_page, run
from tests.support import proxy as faults
from tests.support.ports import free_port
from tests.support.programs import ROOT

pytestmark = pytest.mark.slow

TRAINING = {"start": [1.5, -0.3, 0.01], "steps": 8}
STEP = "/step"


def on_steps(proxy, *planned):
    """One fault for each step in turn. A preflight takes none."""
    waiting = iter(planned)

    def choose(exchange):
        is_step = exchange.command == "POST" and STEP in exchange.path
        return next(waiting, faults.relay) if is_step else faults.relay

    proxy.choose = choose
    return waiting


@pytest.mark.parametrize("case", cases_in("inputs", "sessions", "workers", "solving"))
def test_case(call, case):
    call(case)


def trained_in_python(python, dtype="float64"):
    x = np.array(TRAINING["start"], dtype)
    session = python.create(x, optimizer={"name": "adam", "lr": 0.1})
    for _ in range(TRAINING["steps"]):
        session.update(x, x.copy())
    return x.tolist()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_it_trains_to_the_bits_of_the_python_client(call, python, dtype):
    assert call("runs.train", dtype=dtype, **TRAINING) == trained_in_python(python, dtype)


def test_each_call_counts_once_through_lost_requests_and_replies(call, python, proxy):
    for request in "POST /v1/sessions", "PUT ", "DELETE ":
        proxy.once(faults.drop_reply, request)
    busy = faults.answer(503, headers={"Retry-After": "0"})
    lost = faults.drop_reply, faults.cut_reply, faults.drop_request, busy
    left = on_steps(proxy, *(each for fault in lost for each in (fault, faults.duplicate)))
    before = len(python.sessions())
    ended = call("runs.train", url=proxy.url, **TRAINING)
    assert (len(python.sessions()), list(left)) == (before, [])
    assert ended == trained_in_python(python)


@pytest.mark.parametrize("encoding", ["raw", "safetensors"])
def test_a_reply_that_is_cut_but_looks_whole_is_resent(call, proxy, encoding):
    def shorten(exchange):
        status, headers, body = exchange.forward()
        exchange.reply(status, headers, body[:-8])

    on_steps(proxy, shorten)
    gradient = {"a": 1, "b": 2} if encoding == "raw" else {"b": 2}
    assert call("runs.stepOnce", url=proxy.url, gradient=gradient)["b"] == -2


def test_silence_counts_as_a_lost_reply(call, python, proxy):
    on_steps(proxy, silence := faults.Withhold(forward=True))
    patient = {"timeoutSeconds": 0.3, "firstPatienceSeconds": 120}
    assert call("runs.train", url=proxy.url, **patient, **TRAINING) == trained_in_python(python)
    assert silence.reached.wait()


def test_it_moves_on_from_a_url_that_fails(call, python, own_service, proxy):
    with faults.Proxy(own_service.port) as other:
        first, second = sorted([proxy, other], key=lambda each: each.url)
        on_steps(first, faults.relay, faults.cut_reply)
        urls = [f"{second.url}, {first.url},", second.url]
        ended = call("runs.train", url=urls, patienceSeconds=0, **TRAINING)
    assert ended == trained_in_python(python)
    assert (first.count("POST /v1/sessions/"), first.count("DELETE")) == (2, 0)


@pytest.mark.parametrize("is_made_again", [False, True])
def test_a_replica_of_the_first_release_deletes_only_the_session_meant(
    call, python, proxy, site, is_made_again
):
    def refuse_the_query(exchange):
        if is_made_again:
            python.session(id := exchange.path.partition("?")[0].rpartition("/")[2]).delete()
            python.create(np.zeros(1), id=id)
        problem = Invalid("This route takes no query string.").to_problem()
        headers = {"Content-Type": PROBLEM_TYPE, "Access-Control-Allow-Origin": site}
        exchange.reply(422, headers, json.dumps(problem).encode())

    before = len(python.sessions())
    proxy.once(refuse_the_query, "DELETE ")
    call("runs.train", url=proxy.url, **TRAINING)
    assert len(python.sessions()) == before + is_made_again


def test_an_error_names_every_url(call):
    urls = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    message = call("runs.failure", url=",".join(urls), patienceSeconds=0)
    assert all(url in message for url in urls)


def test_a_search_goes_on_with_the_same_bits_after_the_service_is_killed(call, own_service, proxy):
    def kill_before_replying(exchange):
        exchange.forward()
        own_service.kill()
        own_service.start(wait=False)
        exchange.hang_up()

    calm, first_process = call("runs.solve"), own_service.pid
    on_steps(proxy, faults.relay, kill_before_replying, *[faults.relay, faults.drop_reply] * 30)
    assert call("runs.solve", url=proxy.url) == calm
    assert own_service.pid != first_process
    assert calm["x"] == pytest.approx([0.8, 0.64])


@pytest.mark.parametrize(("gradient", "applied"), [(1, True), (7, False)])
def test_the_next_step_finishes_one_that_failed(call, proxy, gradient, applied):
    on_steps(proxy, faults.cut_reply)
    ended = call("runs.stepAfterFailure", url=proxy.url, next=gradient)
    assert ended == {"applied": applied, "step": 1, "x": [-1], "held": [-1]}


def test_an_aborted_step_can_be_settled(call, own_service, proxy):
    on_steps(proxy, faults.Withhold(forward=True))
    assert call("runs.abortThenSettle", url=proxy.url, direct=own_service.url) == [[0], [-1], None]


def test_no_step_follows_an_upload_that_may_have_worked(call, python, proxy):
    session = python.create(np.zeros(1), optimizer={"name": "sgd", "lr": 1})
    proxy.once(faults.cut_reply, "PUT ")
    assert call("runs.stepAfterFailedUpload", url=proxy.url, id=session.id) == [4]


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (404, {}, "Refused: A proxy or another server answered 404"),
        (301, {"Location": "/v1/optimizers"}, "Refused: .* Use the URL that it redirects to"),
        (502, {}, "Unreachable: .* Check that the service behind it is running"),
    ],
)
def test_another_servers_answer_is_named(call, proxy, site, status, headers, message):
    proxy.once(
        faults.answer(status, headers=headers | {"Access-Control-Allow-Origin": site}), "GET"
    )
    assert re.match(message, call("runs.failure", url=proxy.url, patienceSeconds=0))
    assert proxy.count("GET") == 1


def test_a_page_asks_once_for_all_its_steps(page, proxy):
    in_page(page, "runs.train", {"url": proxy.url, "token": TOKEN, **TRAINING, "steps": 30})
    methods = [request.split()[0] for request in proxy.requests if STEP in request]
    assert methods == ["OPTIONS"] + ["POST"] * 30


def test_a_page_that_is_not_let_in_is_told_the_flag(page, site, proxy):
    proxy.choose = lambda _: faults.answer(403)
    message = in_page(page, "runs.failure", {"url": proxy.url, "patienceSeconds": 0})
    assert f"--cors-origins {site}" in message


def run_in_node(project, own_service, *arguments):
    access = {"GRADWIRE_URL": own_service.url, "GRADWIRE_TOKEN": TOKEN}
    return run("node", *arguments, cwd=project, **access)


@pytest.mark.parametrize("page_name", ["docs/javascript.md", "client/js/README.md"])
def test_the_examples_of_the_docs_run_and_print_what_they_say(project, own_service, page_name):
    blocks = re.findall(r"^```js\n(.*?)^```", (ROOT / page_name).read_text(), re.M | re.S)
    script = "\n".join(blocks)
    promised = re.findall(r"console\.log\(.*\); // (.*)", script)
    printed = run_in_node(project, own_service, "--input-type=module", "--eval", script)
    assert printed.splitlines() == promised != []


def test_a_typescript_program_compiles_and_runs(project, own_service):
    (project / "typed.ts").write_text((HERE / "typed.ts").read_text())
    flags = "--strict", "--module", "nodenext", "--target", "es2022"
    run("tsc", *flags, "typed.ts", cwd=project)
    assert run_in_node(project, own_service, "typed.js") == "true 0.5 1 not-found\n"


def test_the_source_agrees_with_its_types_and_is_formatted():
    run("tsc", cwd=PACKAGE)
    run("prettier", "--check", ".", cwd=PACKAGE)


def test_the_package_has_the_projects_version_and_licence_and_no_dependency(project):
    installed = project / "node_modules" / "gradwire"
    assert json.loads((installed / "package.json").read_text())["version"] == __version__
    assert (installed / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert [path.name for path in installed.parent.glob("[!.]*")] == ["gradwire"]
