"""A template is a program from a stranger."""

import contextlib
import time

import psutil
import pytest

import jaxlm
from jaxlm.data.chat.worker import START
from tests.helpers import long_but_for, prepared, python, write_jsonl

RECORD = {"prompt": "When?", "completion": "At six."}
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set ns = namespace(s='x' * 2**20) %}{% for _ in range(60) %}{% set ns.s = ns.s + ns.s %}{% endfor %}"
CASES = [
    (LOOPS, "passes the limit of 3 s"),
    (DOUBLING, "passes the limit of 5.. MiB"),
    ("{{ 'x' * 10**10 }}", "passes the limit of 5.. MiB"),
    ("{{ 'x' * 10**6 }}{{ messages[1].content }}", "writes more than the limit"),
    ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses past the limit"),
    ("{% include 'other.jinja' %}", "line 1 reads another template"),
    ("{{ 9 ** (9 ** 12) }}", "passes the limit"),
    ("{{ 'x'.ljust(10**10) }}", "passes the limit of 5.. MiB"),
    ("{{ 'x' | center(10**10) }}", "passes the limit of 5.. MiB"),
    ("{{ '%9999999999s' % 'x' }}", "passes the limit of 5.. MiB"),
    ("{{ range(10**9) | list }}", "sandbox forbids"),
    ("{{ lipsum(10**9) }}", "passes the limit"),
    ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "recurses past the limit"),
    ("{% for a in [1] %}" * 30 + "{% endfor %}" * 30, "cannot be compiled"),
    ("{% import 'other.jinja' as other %}", "reads another template"),
]


def workers():
    return [child for child in psutil.Process().children() if START in child.cmdline()]


@pytest.mark.parametrize(("template", "message"), long_but_for(CASES, 2), ids=range(len(CASES)))
def test_a_template_past_a_limit_stops_the_run_soon_and_leaves_no_process(tmp_path, template, message):
    (tmp_path / "t.jinja").write_text(template)
    file = write_jsonl(tmp_path / "a.jsonl", [RECORD] * 1500)  # several groups, which are in flight together
    start = time.monotonic()
    with pytest.raises(jaxlm.DataError, match=f"template of .*t.jinja .*{message}.* rendering .*a.jsonl, line "):
        prepared(file, chat_template=str(tmp_path / "t.jinja"), skip_bad_lines=True)
    assert time.monotonic() - start < 60
    assert not workers()
    assert len(prepared(write_jsonl(file, [RECORD])).lengths) == 1


@pytest.mark.long
def test_the_worker_ends_with_a_parent_that_is_killed():
    program = (
        "import os, psutil; from jaxlm.data.chat.encoder import ChatEncoder;"
        "from jaxlm.data.tokenize.tokenizer import ByteTokenizer;"
        "ChatEncoder(ByteTokenizer(), None).end_marker(); print(psutil.Process().children()[0].pid, flush=True);"
        "os._exit(0)"
    )
    pid = int(python("-c", program).stdout)
    deadline = time.monotonic() + 10
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
