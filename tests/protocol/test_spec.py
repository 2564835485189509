"""The spec and the package's README say what the code does."""

import re
import runpy
from pathlib import Path

import pytest

from tailrace_protocol import ErrorCode, messages

ROOT = Path(__file__).parents[2]
SPEC = (ROOT / "docs" / "protocol.md").read_text("utf-8")
README = (ROOT / "protocol" / "README.md").read_text("utf-8")
render = runpy.run_path(str(ROOT / "protocol" / "generate_spec.py"))["render"]


def test_the_generated_blocks_are_current():
    assert render(SPEC) == SPEC, "run: python protocol/generate_spec.py"


def test_a_table_that_has_drifted_is_put_right():
    drifted = SPEC.replace("| `max_in_flight` | u32 |", "| `max_in_flight` | u16 |")
    assert drifted != SPEC
    assert render(drifted) == SPEC


def test_a_block_cannot_be_dropped_unnoticed():
    with pytest.raises(ValueError, match="each of these blocks once"):
        render(SPEC.replace("<!-- generated: errors -->", ""))


def test_every_message_and_struct_has_one_section():
    headings = re.findall(r"^### (\w+)$", SPEC.partition("\n## Messages\n")[2], re.MULTILINE)
    names = [name for name, cls in vars(messages).items() if hasattr(cls, "__attrs_attrs__")]
    assert sorted(headings) == sorted(names)


def test_the_prose_names_only_messages_and_codes_that_exist():
    named = set(re.findall(r"`([A-Z][A-Za-z_]+)`", SPEC))
    assert named - {*messages.__all__, *ErrorCode.__members__} == set()


def test_every_link_to_a_section_finds_it():
    headings = re.findall(r"^#+ (.+)$", SPEC, re.MULTILINE)
    anchors = {heading.lower().replace(",", "").replace(" ", "-") for heading in headings}
    assert set(re.findall(r"#([\w-]+)\)", SPEC + README)) - anchors == set()


def test_the_readmes_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    names = {}
    exec(code, names)
    assert names["envelope"].correlation_id == 7
