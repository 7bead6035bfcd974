"""Node and Chromium, each calling the functions in cases/ from a project that has the package."""

import json
import re
import subprocess
from pathlib import Path

from tests.support.programs import ROOT, program, search_path
from tests.support.server import clean_environment

HERE = Path(__file__).parent
PACKAGE = ROOT / "client" / "js"
TOKEN = "a-secret-for-the-javascript-tests"
PAGE = """<!doctype html>
<script type="importmap">
  { "imports": { "gradwire": "./node_modules/gradwire/src/index.js" } }
</script>
"""
CALL = """async ([module, name, options]) => {
  const cases = await import(`./cases/${module}.mjs`);
  return JSON.stringify((await cases[name](options)) ?? null);
}"""


def run(name, *arguments, cwd, **variables):
    """What a program prints. It must succeed."""
    environment = clean_environment(PATH=search_path(), **variables)
    command = [program(name), *arguments]
    ran = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def cases_in(*modules):
    """Each function that these modules export, as "module.function"."""
    texts = {module: (HERE / "cases" / f"{module}.mjs").read_text() for module in modules}
    pattern = re.compile(r"^export async function (\w+)", re.MULTILINE)
    return [f"{module}.{name}" for module, text in texts.items() for name in pattern.findall(text)]


def in_node(project, case, options):
    script = f"console.log(await ({CALL})({json.dumps([*case.split('.'), options])}))"
    return json.loads(run("node", "--input-type=module", "--eval", script, cwd=project))


def in_page(page, case, options):
    return json.loads(page.evaluate(CALL, [*case.split("."), options]))
