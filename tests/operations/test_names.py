"""Names, secrets and quotas, as people write them in GRADWIRE_TOKENS and in a token file."""

import pytest

from gradwire.protocol.errors import Invalid
from gradwire_service.api.names import Holder, read_file, read_variable
from gradwire_service.sessions import Quota

FILE = """# The lab, all of it
* max_sessions=10 max_in_flight_bytes=1GiB
ops:first+secret admin  # On call, this week
ops : second-secret

vision:third-secret\tMAX-SESSIONS = none max_stored_bytes=1.5 GB, speech:fourth-secret
"""


@pytest.mark.parametrize(
    "text",
    [
        "hush",
        ":hush",
        "a:",
        "a b:hush",
        "a:hu sh",
        "a:hush,b:hush",
        "{a}:hush",
        ",",
        "a:hushé",
        "",
        " ",
    ],
)
def test_a_malformed_list_is_refused_without_showing_it(text):
    with pytest.raises(Invalid, match="GRADWIRE_TOKENS") as refusal:
        read_variable(text.replace("sh", "sh-0123456789"))
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    "secret",
    [
        *("x", "password", "123456789", "xxxxxxxxxxxxxxxx", "vision-team", '"a-quoted-secret"'),
        *("$VISION_SECRET", "${VISION_SECRET}", "$(VISION_SECRET)", "%VISION_SECRET%"),
        *("{{vision_secret}}", "<your-secret-here>"),
    ],
)
def test_a_secret_that_is_easy_to_guess_is_refused(secret):
    with pytest.raises(Invalid, match="Entry 2 of GRADWIRE_TOKENS"):
        read_variable(f"speech:first-secret,vision-team:{secret}")


@pytest.mark.parametrize(
    "secret", ["ten:enough", "ten#enough;", "$9fK{x}%q'Lp2", "q83vEjRWeJq83vEjRWeJ/+A="]
)
def test_other_secrets_are_taken_as_they_are(secret):
    assert read_variable(f"ada:{secret}").holders == {secret: Holder("ada")}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_gives_admins_by_secret_and_quotas_by_name(tmp_path, encoding, newline):
    (path := tmp_path / "tokens").write_text(FILE, encoding, newline=newline)
    names = read_file(path)
    assert names.holders == {
        "first+secret": Holder("ops", is_admin=True),
        "second-secret": Holder("ops"),
        "third-secret": Holder("vision"),
        "fourth-secret": Holder("speech"),
    }
    assert names.quotas.of("speech") == Quota(10, None, 1 << 30)
    assert names.quotas.of("vision") == Quota(None, 1_500_000_000, 1 << 30)
    assert names.quotas.of("") == Quota()


@pytest.mark.parametrize(
    ("text", "nbytes"), [("2048", 2048), ("2k", 2000), ("2Ki", 2048), ("2 MiB", 2 << 20), ("0", 0)]
)
def test_sizes_are_read_as_people_write_them(text, nbytes):
    names = read_variable(f"a:first-secret max_stored_bytes={text} admin")
    assert names.quotas.of("a").max_stored_bytes == nbytes


@pytest.mark.parametrize(
    "line",
    [
        *("a:hush-secret admins", "a:hush-secret admin=false", "a:hush-secret hush=1", "* admin"),
        *(f"a:hush-secret max_sessions={n}" for n in ("", "-1", "1.5", "2k", "1,000", "hush")),
        *(
            f"a:hush-secret max_stored_bytes={n}"
            for n in ("1e9", "2GB;", "1.2.3", "2 XB", "9" * 400)
        ),
        *("ops:first-secret admin", "ops:hush-secret max_sessions=2", "a: #hush-secret"),
        # As >> leaves a file whose last line had no break, and as other programs' files have it.
        *("a:hush-secretb:hush-other admin", "a:hush-secret;b:hush-other", "a:hush-secret:admin"),
        *("a:hush-secret#old", "a:hush-secret# old", "a:hush-secret;", "a:hush-secret;admin"),
    ],
)
def test_a_doubtful_line_is_refused_by_its_number_without_showing_it(tmp_path, line):
    (path := tmp_path / "tokens").write_text(f"ops:first-secret max_sessions=1\n\n{line}\n")
    with pytest.raises(Invalid, match="Line 3 of") as refusal:
        read_file(path)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"# Nobody yet\n* max_sessions=1\n", "holds no name:secret"),
        (FILE.encode("utf-16"), "not in UTF-8"),
        (None, "No such file"),
    ],
)
def test_a_file_that_lets_nobody_in_is_refused(tmp_path, content, cause):
    if content:
        (tmp_path / "tokens").write_bytes(content)
    with pytest.raises(Invalid, match=cause):
        read_file(tmp_path / "tokens")
