"""The Dockerfile's own commands, carried out without a Docker engine.

A folder stands for the file system, a clean venv for the base image, and setpriv for USER.
`useradd` is imitated, since it would change this machine. Of the kernels only Adam's are built, as
the tests use no other and all of them would take minutes.
"""

import json
import os
import re
import shutil
from pathlib import Path

from tests.install.tools import make_venv, run
from tests.support.programs import program

STAND_INS_FOR_OTHER_KERNELS = """
from gradwire_service.optim.compile import RULES, all_variants, cache, machine, variants_for
adams = variants_for([RULES["adam"]()], "float64")
for label, variant in all_variants().items():
    for cpu in () if variant in adams else machine.CPUS:
        cache.write(label, cpu, b"")
"""


class Image:
    def __init__(self, context: Path, root: Path) -> None:
        self.context, self.root, self.workdir = context, root, root
        self.env = {"PYTHONPATH": ""}  # A developer's own could hide what the image installed.
        self.uid = 0
        self.settings: dict[str, str] = {}
        text = (context / "Dockerfile").read_text().replace("\\\n", "")
        for instruction, argument in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
            if instruction in ("CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK"):
                self.settings[instruction] = argument
            else:
                getattr(self, f"_{instruction.lower()}")(self._moved(argument))

    @property
    def command(self) -> list[str]:
        return json.loads(self.settings["ENTRYPOINT"]) + json.loads(self.settings["CMD"])

    @property
    def health_check(self) -> list[str]:
        return ["sh", "-c", self.settings["HEALTHCHECK"].partition(" CMD ")[2]]

    def as_user(self, command: list[str]) -> list[str]:
        if os.geteuid() != 0 or self.uid == 0:
            return command
        # It may still read, since Python itself can be in root's home. It may not write.
        reading = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
        ids = (f"--reuid={self.uid}", f"--regid={self.uid}", "--clear-groups")
        return [program("setpriv"), *ids, *reading, "env", *command]

    def give_to_user(self, folder: Path) -> None:
        if os.geteuid() == 0:
            os.chown(folder, self.uid, self.uid)

    def _moved(self, text: str) -> str:
        return re.sub(r"(?<![^\s=])/", f"{self.root}/", text)

    def _from(self, base: str) -> None:
        version = re.fullmatch(r"python:(3\.\d+)-slim", base)[1]
        programs = make_venv(version, self.root / "usr")
        self.env["PATH"] = os.pathsep.join([str(programs), os.defpath])

    def _copy(self, argument: str) -> None:
        source, target = argument.split()
        everything, *rules = re.findall(
            r"^[^#\n].*", (self.context / ".dockerignore").read_text(), re.M
        )
        assert (source, everything) == (".", "*")
        for name in (rule[1:] for rule in rules if rule.startswith("!")):
            Path(target, name).parent.mkdir(parents=True, exist_ok=True)
            copy = shutil.copytree if (self.context / name).is_dir() else shutil.copy
            copy(self.context / name, Path(target, name))

    def _run(self, command: str) -> None:
        if user := re.fullmatch(r"useradd --uid \d+ --create-home (\w+)", command):
            self._home = self.root / "home" / user[1]
            self._home.mkdir(parents=True)
            return
        if command.endswith("optim.compile"):
            run("python", "-c", STAND_INS_FOR_OTHER_KERNELS, cwd=self.workdir, env=self.env)
        run(*self.as_user(["sh", "-c", command]), cwd=self.workdir, env=self.env)

    def _user(self, uid: str) -> None:
        self.uid = int(uid)
        self.give_to_user(self._home)
        self.env |= {"HOME": str(self._home), "XDG_CACHE_HOME": "", "XDG_DATA_HOME": ""}

    def _workdir(self, folder: str) -> None:
        self.workdir = Path(folder)

    def _env(self, assignments: str) -> None:
        self.env |= dict(each.split("=", 1) for each in assignments.split())
