import pickle

import pytest

from gradwire.protocol import errors

KINDS = [
    kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, errors.GradwireError)
]


def test_a_problem_has_these_members():
    assert errors.StepConflict("Used.", step=7).to_problem() == {
        "type": "urn:gradwire:step-conflict",
        "title": "Step conflict",
        "status": 409,
        "detail": "Used.",
        "step": 7,
    }


@pytest.mark.parametrize("kind", KINDS)
def test_every_error_survives_the_wire_and_a_process_pool(kind):
    sent = kind("Why.", limit="bytes")
    for got in (
        errors.GradwireError.from_problem(sent.to_problem()),
        pickle.loads(pickle.dumps(sent)),
    ):
        assert (type(got), str(got), got.facts) == (kind, "Why.", {"limit": "bytes"})
        assert got.status == kind.status


@pytest.mark.parametrize(("status", "is_final"), [(410, True), (429, False), (503, False)])
def test_a_newer_services_problem_is_resent_or_not_by_its_status(status, is_final):
    problem = {"type": "urn:gradwire:brand-new", "status": status, "detail": "New."}
    error = errors.GradwireError.from_problem(problem)
    assert (error.status, isinstance(error, errors.Refused)) == (status, is_final)


@pytest.mark.parametrize("kind", KINDS)
def test_a_programs_own_subclass_takes_over_no_problem(kind):
    class Own(kind):
        pass

    assert type(errors.GradwireError.from_problem(Own("Why.").to_problem())) is kind


def test_a_callers_text_is_shortened_and_escaped():
    assert errors.quoted("a\nb") == r"'a\nb'"
    assert len(errors.quoted("x" * 1000)) == 80


def test_suggestions():
    assert errors.suggestion("ADMA", ["sgd", "Adam"]) == "did you mean 'Adam'?"
    assert errors.suggestion("zzz", ["sgd", "adam"]) == "use one of 'sgd', 'adam'."
    assert errors.suggestion("zzz", map(str, range(100))).endswith("'23', ....")


def test_a_slip_is_found_among_many_names():
    names = [f"layers.{n}.attention.weight" for n in range(5000)]
    assert "'layers.4321.attention.weight'" in errors.suggestion(
        "layers.4321.atention.weight", names
    )
