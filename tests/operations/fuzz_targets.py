"""Each decoder as a fuzzer sees it: a check that takes any bytes, and inputs to start from.

Many inputs leave out framing that mutation would break, such as lengths and compression.
"""

import asyncio
import base64
import json
import tempfile
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl

import msgspec
import numpy as np
from msgspec import msgpack

from gradwire.protocol import codecs, media, safetensors, slice_files
from gradwire.protocol.coding import Coding
from gradwire.protocol.layout import Layout
from gradwire.protocol.safetensors_header import read_header
from gradwire.protocol.slices import Slice
from gradwire_service.api import names, weights_file
from gradwire_service.exports import csv_table, json_lines
from gradwire_service.exports.runs import Run
from gradwire_service.sessions import Replica, SessionKey, creation, tokens, whole
from gradwire_service.sessions.machine import checkpoints, curves
from gradwire_service.sessions.machine.shards import questions
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.records.steps import Arrival
from gradwire_service.sessions.replica.pages import paged
from gradwire_service.sessions.replica.shards import errands
from gradwire_service.store import SLICES
from tests.operations import backups, properties, samples
from tests.operations.properties import LIMITS, or_refusal
from tests.support.histories import with_history

_NEWER_SETTINGS = [
    {"optimizer": "lbfgs", "bounds": {"b": [-5, 5]}, "stop": {"gtol": 1e-9}, "tags": {"a": 1}},
    {"optimizer": "sgd", "clip": {"each": 1}, "privacy": {"noise_multiplier": 1, "delta": 1e-5}},
    {"optimizer": "sgd", "reduce": "median", "accumulate": 5},
    {"workers": {"mode": "population", "count": 1}, "wire": {"up": "top_k", "down": "low_rank"}},
]
_SHAPES = {"w": (20, 30), "b": (300,), "s": (), "none": (0, 3), "k": (3, 4, 5)}
_files = []


class Target(NamedTuple):
    check: Callable[[bytes], None]
    seeds: Callable[[], Iterable[bytes]]


def make_samples(http):
    """Call this first."""
    _files[:] = samples.make_checkpoints(http, [*samples.SETTINGS, *_NEWER_SETTINGS])


def _fields(data, count):
    """So many texts, with a zero byte after each, and then the rest of the bytes."""
    *texts, rest = (data + b"\0" * max(0, count - data.count(0))).split(b"\0", count)
    return *(text.decode(errors="replace") for text in texts), rest


def _framed(data):
    header, _, body = data.partition(b"\0")
    return len(header).to_bytes(8, "little") + header + body


def _unframed(file):
    end = 8 + safetensors.header_size(file)
    return file[8:end] + b"\0" + file[end:]


def _sparse():
    return {"w": {"indices": [0, 2], "values": [[1, 2], [3, 4e-3]]}, "b": ["NaN", None]}


def json_seeds():
    for document in (samples.PARAMS, _sparse()):
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            yield json.dumps(document).encode(encoding)


def check_file(data):
    properties.check_safetensors(data)
    properties.check_checkpoint(data)


def file_seeds():
    sparse = properties.json_tensors.read_named(_sparse(), "grads")
    return [b"".join(safetensors.dump(sparse)), *_files]


def check_ledger(data):
    settings, _, ledger = data[1:].decode(errors="replace").partition("\0")
    arrays, _ = samples.take_apart(_files[sum(data[:1]) % len(_files)])
    properties.check_checkpoint(samples.put_together(arrays, settings=settings, ledger=ledger))


def ledger_seeds():
    for place, file in enumerate(_files):
        texts = map(json.dumps, samples.take_apart(file)[1].values())
        yield bytes([place]) + "\0".join(texts).encode()


def check_codec(data):
    """Any bytes decode to every value. What they decode to, sent again, is decoded as promised."""
    label, skip, exact, span, body = _fields(data, 4)
    layout = Layout(_SHAPES, "float64" if len(body) % 2 else "float32")
    codec = or_refusal(codecs.codec_of, label)
    if codec is None or (selection := or_refusal(media.from_skip, layout, skip)) is None:
        return
    assert codecs.codec_of(codec.label) == codec
    plain = or_refusal(media.from_places, layout, exact, "exact")
    if codec.is_divisible and span:  # The other codecs are cut only between tensors.
        part = Slice(layout, *sorted(zlib.crc32(span[n::2].encode()) % layout.size for n in (0, 1)))
        selection, plain = part.narrowed(selection), part.narrowed_mask(plain)
    coding = Coding(codec, selection, plain)
    coded = np.resize(np.frombuffer(body or b"\0", np.uint8), coding.nbytes)
    values, again = (np.full(selection.size, fill, layout.dtype) for fill in (1, 2))
    coding.decode(coded, values)
    coding.decode(coded, again)
    assert values.tobytes() == again.tobytes()
    if coding.seams == (0, 0):
        error, rounded = np.empty((2, selection.size), layout.dtype)
        coding.encode_with_feedback(values, coded, error=None, new_error=error, rounded=rounded)
        coding.decode(coded, again)
        np.testing.assert_array_equal(again, rounded)
        assert np.isfinite(values).all() or not np.isfinite(rounded).all()


def codec_seeds():
    layout = Layout(_SHAPES, "float32")
    values = np.linspace(-1, 1, layout.size, dtype=np.float32)
    for label in ("bfloat16", "int8", "int4", "low_rank;rank=2", "top_k;fraction=0.05"):
        coding = Coding(codecs.codec_of(label), layout.everything)
        coded, (error, rounded) = np.empty(coding.nbytes, np.uint8), np.stack([values, values])
        coding.encode_with_feedback(values, coded, error=None, new_error=error, rounded=rounded)
        for fields in ("\0\0", "2-3\x001\0", "\x004\0span"):
            yield f"{label}\0{fields}\0".encode() + coded.tobytes()


def _slice():
    return Slice(Layout({"w": (5, 2), "b": (3,), "s": ()}, "float32"), 3, 12)


def check_slice_file(data):
    layout = _slice()

    def load(file):
        return slice_files.load(layout, layout.whole.everything, safetensors.load_table(file)[0])

    if (packed := or_refusal(load, _framed(data))) is None:
        return
    assert packed.values.shape == (packed.selection.size,)
    for piece, rows in packed.selection.rows.items():
        assert rows.tolist() == sorted(set(rows.tolist()) & set(range(layout.shapes[piece][0])))
    again = load(b"".join(slice_files.dump(layout, packed)))
    assert again.values.tobytes() == packed.values.tobytes()


def slice_file_seeds():
    for rows, size in (({}, 9), ({"rows.0": np.array([1, 3]), "rows.1": np.uint8([0, 2])}, 4)):
        yield _unframed(b"".join(safetensors.dump({"values": np.ones(size, np.float32), **rows})))


def check_weights_file(data):
    """The steps of `read_creation`, without its request."""
    query, text, body = _fields(data, 2)

    def create():
        fields = dict(parse_qsl(query))
        exclude = weights_file._patterns(fields.pop("exclude", ""))
        settings, header = weights_file._settings(fields), read_header(text.encode())
        safetensors.check_data_size(header, len(body))
        setup = weights_file._setup(header, settings, exclude, [], LIMITS)
        table = safetensors.table_of(header, memoryview(body)).only(setup.layout.index)
        return setup, whole(setup.layout, table, "The file's tensors")

    if (created := or_refusal(create)) is None:
        return
    setup, params = created
    arrays, _ = safetensors.load(_framed(text.encode() + b"\0" + body))
    expected = [arrays[name].astype(setup.layout.dtype).ravel() for name in setup.layout.names]
    np.testing.assert_array_equal(params.values, np.concatenate(expected))
    assert np.isfinite(params.values).all()


def weights_file_seeds():
    arrays = {"w": np.ones((2, 3), np.float16), "b": np.ones(2), "n": np.int64(3), "m": np.zeros(1)}
    file = _unframed(b"".join(safetensors.dump(arrays, {"format": "pt"})))
    for query in (
        "optimizer=adamw&lr=1e-4&clip.norm=1&exclude=m,n*&dtype=float32&tags.seed=1",
        'bounds.w=[0,2]&stop.gtol=1e-6&optimizer={"name":"lbfgs"}&exclude=["b"]',
        "workers.mode=sync&workers.count=2&wire=int8&shards=2&schedule=cosine&schedule.total_steps=9",
    ):
        yield query.encode() + b"\0" + file


def check_history_page(data):
    """A page that passes its check can be read at any resolution, exported and stored again."""
    try:
        (history := History.from_bytes(zlib.compress(data, 0))).check()
    except ValueError:
        return
    for first, most in ((0, 2), (2, 3), (0, 1000)):
        points = json.loads(msgspec.json.encode(curves.read(history, first, 2**53, most)))["points"]
    runs = [Run("id", None, points)]
    b"".join([*csv_table.encode(runs, for_excel=True), *json_lines.encode(runs)])
    pages = [History.from_bytes(page.data) for page in paged(history)]
    assert History.joined(pages).to_bytes() == history.to_bytes()
    history.folded().check()


def _checkpoints_with_history():
    return _files[0], with_history(_files[0], np.array([3, 2, np.nan, 1, 0.5, 0.25]), exact=2)


def history_page_seeds():
    for file in _checkpoints_with_history():
        yield zlib.decompress(base64.b64decode(safetensors.load(file)[1]["history"]))


def check_checkpoint_history(data):
    place, updates, step, page = _fields(data, 3)
    arrays, metadata = safetensors.load(_files[0])
    del metadata["history"]
    text = base64.b64encode(zlib.compress(page, 0)).decode()
    given = {"updates": updates, "history_step": step, f"{'earlier_' * bool(place)}history": text}
    metadata |= {key: value for key, value in given.items() if value}
    properties.check_checkpoint(b"".join(safetensors.dump(arrays, metadata)))


def checkpoint_history_seeds():
    for page in history_page_seeds():
        for fields in (b"\0\0\0", b"\x002\x001\0", b"earlier\x005\0\0"):
            yield fields + page


@cache
def _replica():
    folder, runner = tempfile.TemporaryDirectory(), asyncio.Runner()
    runner.run((replica := Replica.at(None, Path(folder.name), LIMITS)).open())
    return replica, runner, folder


def check_mail(data):
    """As a whole message, a notice and an errand, to a replica that has no such slice."""
    replica, runner, _ = _replica()

    async def deliver():
        replica.journal.mail.on_message(data)
        replica.journal.mail.on_message(msgpack.encode(("notice", "other", "", data)))
        return await errands.serve(replica, data)

    answer = msgpack.decode(runner.run(deliver()), type=errands.Answer)
    assert answer.is_declined or answer.problem or answer.is_outdated


def mail_seeds():
    key = SessionKey(SLICES, "/id/0123456789abcdef/0/0")
    subject = questions.Subject("combine", [Arrival("0", 1, "hash", 1.0, None, 1.0)], False)
    for question in (
        questions.Measure(subject),
        questions.CheckBounds({"bounds": None}),
        errands.Propose(b"[1,{}]", "commit", questions.Measure(subject)),
    ):
        errand = msgpack.encode(errands.Errand(key, "commit", question))
        yield from (errand, msgpack.encode(("call", "other", "name", errand)))
    yield msgpack.encode(("answer", "other", "name", msgpack.encode(errands.Answer())))
    yield msgpack.encode((key, True))


def check_token_file(data):
    """What is read means the same when it is written out plainly."""
    path = Path("tokens")
    or_refusal(names.read_variable, data.decode(errors="surrogateescape"))
    if (read := or_refusal(names.parse_file, path, data)) is None:
        return
    lines = []
    for secret, (name, is_admin) in read.holders.items():
        quota = read.quotas.of(name)._asdict().items()
        words = [f"{key}={amount}" for key, amount in quota if amount is not None]
        lines.append(" ".join([f"{name}:{secret}", *words, *["admin"] * is_admin]))
    again = names.parse_file(path, "\n".join(lines).encode())
    assert (again.holders, again.quotas.by_name) == (read.holders, read.quotas.by_name)


def token_file_seeds():
    yield b"a:0123456789 admin,b : abcdefghij"
    yield "\ufeff# names\r\n* max_sessions=10 max-stored-bytes = 1.5 GiB\r\n".encode() + (
        b"vision:0123456789 max_in_flight_bytes=500MB max_sessions=none # ours\r\n"
    )


def check_session_token(data):
    """A token names one session of one owner, and no log keeps its secret."""
    text = data.decode("latin-1")
    if claim := tokens.read(text):
        _, owner, session, id, secret = text.split("~")
        assert (claim.key, claim.proof.id) == ((owner, session), id)
        assert owner != SLICES and creation.is_id(session)
        assert secret not in tokens.without_secrets(f"/tokens/{text}?") + claim.proof.digest


def session_token_seeds():
    for owner in ("vision", ""):
        yield f"gw~{owner}~run-1.a~{'0a' * 8}~{'1b' * 24}".encode()


def check_identity(data):
    arrays, document = samples.take_apart(_files[sum(data[:1]) % len(_files)])
    ledger, _, identity = data[1:].decode(errors="replace").partition("\0")
    texts = {"settings": json.dumps(document["settings"]), "identity": identity}
    backups.check_identity(samples.put_together(arrays, ledger=ledger, **texts))


def identity_seeds():
    for place, file in enumerate(_files):
        same = checkpoints.write(backups.check_identity(file), None, with_identity=True)
        metadata = safetensors.load(b"".join(same))[1]
        yield bytes([place]) + "{ledger}\0{identity}".format_map(metadata).encode()


TARGETS = {
    "json": Target(properties.check_json, json_seeds),
    "file": Target(check_file, file_seeds),
    "header": Target(lambda data: check_file(_framed(data)), lambda: map(_unframed, file_seeds())),
    "ledger": Target(check_ledger, ledger_seeds),
    "codec": Target(check_codec, codec_seeds),
    "slice-file": Target(check_slice_file, slice_file_seeds),
    "weights-file": Target(check_weights_file, weights_file_seeds),
    "history-page": Target(check_history_page, history_page_seeds),
    "checkpoint-history": Target(check_checkpoint_history, checkpoint_history_seeds),
    "mail": Target(check_mail, mail_seeds),
    "token-file": Target(check_token_file, token_file_seeds),
    "session-token": Target(check_session_token, session_token_seeds),
    "backup": Target(backups.check_backup, lambda: [backups.sample()]),
    "manifest": Target(
        lambda data: backups.check_backup(backups.with_manifest(data)),
        lambda: [backups.manifest_text()],
    ),
    "identity": Target(check_identity, identity_seeds),
}
