"""How a plug-in is found, and what its author is told about a mistake."""

import sys

import pytest

from gradwire import Invalid, PluginFailed
from gradwire_service.optim.registry import name_of
from tests.plugins.files import HEAVY_BALL, line_of, loaded, write

SCHEDULE = """
    class Halved(Schedule):
        name: Literal["{0}"] = "{0}"

        def multiplier(self, k):
            return 0.5
"""


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def names_in(*plugins):
    with loaded(*plugins) as members:
        return [name_of(member) for member in members]


@pytest.mark.parametrize(
    ("file", "given"),
    [
        ("mine.py", "mine"),
        ("mine.py", "mine.py"),
        ("a b/my-rules.v2.py", "./a b/my-rules.v2.py"),
        ("lab/random.py", "lab/random.py"),
        ("lab/mine.py", "lab/"),
        ("lab/mine.py", "lab.mine"),
        ("lab/__init__.py", "lab"),
    ],
)
def test_it_is_found_by_name_or_by_path(tmp_path, file, given):
    write(tmp_path / file, SCHEDULE.format("halved"))
    assert names_in(given) == ["halved"]
    assert not list(tmp_path.rglob("*.pyc"))


def test_an_installed_package_is_loaded_only_by_its_entry_point(tmp_path):
    write(tmp_path / "site/lab_rules.py", SCHEDULE.format("halved"))
    (info := tmp_path / "site/lab-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: lab\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[gradwire.plugins]\nlab = lab_rules\n")
    sys.path.append(str(tmp_path / "site"))
    assert names_in() == []
    assert names_in("lab") == ["halved"]


def test_files_may_share_a_name_import_each_other_or_come_twice(tmp_path):
    write(tmp_path / "a/mine.py", SCHEDULE.format("first"))
    write(tmp_path / "a/more.py", "from mine import Halved as First", SCHEDULE.format("second"))
    write(tmp_path / "b/mine.py", SCHEDULE.format("third"))
    assert names_in("a", "b/mine.py", "b") == ["first", "second", "third"]


@pytest.mark.parametrize("given", ["nothing", "nothing.py", "no/such", "no.such"])
def test_what_is_not_there_is_named(given):
    with pytest.raises(Invalid, match=f"plug-in {given} cannot be loaded. There is no"):
        names_in(given)


MISTAKES = [
    ("PULL = 0.5", "PULL = = 0.5", "PULL", "invalid syntax"),
    ("PULL = 0.5", "import nowhere", "nowhere", "No module named 'nowhere'"),
    ("PULL = 0.5", "raise SystemExit(0)", "SystemExit", "SystemExit"),
    ("PULL * m", "PUL * m", "PUL *", "'PUL' is not defined"),
    ("self.boost", "self.bost", "bost", "no attribute 'bost'"),
    ('name: Literal["heavy"] = "heavy"', "", "class", "lower-case name"),
    ('name: Literal["heavy"] =', "name =", "class", "type annotation"),
    ('"heavy"', '"Heavy"', "class", "lower-case name"),
    ('"heavy"', '"adam"', "class", "'adam' is taken"),
    ('"heavy"', '"average"', "class", "'average' is taken"),
    ('= "heavy"', '= "other"', "class", "default for name"),
    ("def update", "def updat", "class", "must define update"),
    ("@staticmethod", "", "class", "needs @staticmethod"),
    ("float = 1.0", "float", "class", "default for its option boost"),
    ("float = 1.0", "float = Field(-1.0, ge=0)", "class", "default for boost"),
    ("float = 1.0", 'float | Literal["auto"] = 1.0', "class", "the type of a number"),
    ("float = 1.0", "tuple[float, ...] = (1.0, 2.0)", "class", "the type of a number"),
    ("slots =", "slots: tuple =", "class", "slots with no annotation"),
    ("* self.boost", "/ (at.step - 1)", "at.step", "ZeroDivisionError"),
    ("boost", "match", "class", "option match"),
    ('(Slot("m"),)', 'Slot("m")', "class", "needs a tuple for slots"),
    ('(Slot("m"),)', '("m",)', "class", "needs a tuple for slots"),
    ('(Slot("m"),)', 'tuple(map(Slot, "abcd"))', "class", "room for 3. Use NumpyRule"),
    ('(Slot("m"),)', '(Slot("m"), Slot("m"))', "class", "another name for its slot 'm'"),
    ('Slot("m")', 'Slot("step")', "class", "another name for its slot 'step'"),
    ("(at.lr * self.boost,)", "at.lr", "class", "tuple of numbers from coefficients"),
    (", (m,)", "", "class", "a tuple of its 1 slots"),
    ("(m,)", "(m, m)", "class", "a tuple of its 1 slots"),
]


@pytest.mark.parametrize(("right", "wrong", "place", "cause"), MISTAKES)
def test_a_mistake_is_named_with_its_line(tmp_path, right, wrong, place, cause):
    file = write(tmp_path / "mine.py", HEAVY_BALL.replace(right, wrong))
    with pytest.raises(Invalid, match=rf"mine\.py, line {line_of(file, place)}\b.*{cause}"):
        names_in(file)


def test_a_file_must_have_a_class_from_the_public_module(tmp_path):
    with pytest.raises(Invalid, match="no subclass"):
        names_in(write(tmp_path / "empty.py"))
    inner = "from gradwire_service.optim.rules.lion import Lion\nclass Mine(Lion):\n name: str='x'"
    with pytest.raises(Invalid, match="must subclass KernelRule"):
        names_in(write(tmp_path / "inner.py", inner))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("float = 1.0", "float | None = None\n        x: str = ''", "line 18: self.boost cannot"),
        ("PULL * m", "math.tanh(m)", "line 9: math.tanh needs a library"),
        ("PULL * m", "np.exp(m)", "line 9: np.exp needs a library"),
        ("m = pulled", "assert g\n            m = pulled", "line 21: It cannot raise"),
    ],
)
def test_what_cannot_be_compiled_is_named(tmp_path, right, wrong, cause):
    source = HEAVY_BALL.replace("self.boost", "(self.boost or 1)").replace(right, wrong)
    with pytest.raises(PluginFailed, match=f"HeavyBall cannot be compiled.*{cause}"):
        names_in(write(tmp_path / "mine.py", source))
