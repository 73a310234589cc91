"""What the package prints can go down a pipe on Windows, whose encoding is cp1252."""

import ast
import io
from pathlib import Path

from torch import nn

import subnetlap as sl
from tests.helpers.problems.labelled import dense


def test_a_posterior_and_its_report_print_to_cp1252():
    p, pipe = dense(), io.TextIOWrapper(io.BytesIO(), "cp1252")
    model = nn.Linear(5, 3, dtype=p.x.dtype)
    laplace = sl.fit(model, (p.x, p.y), "classification", structure="kron")
    print(laplace, laplace.evaluate((p.x, p.y)), laplace.plan, file=pipe, flush=True)
    printed = pipe.buffer.getvalue().decode("cp1252")
    assert "Kronecker 3 × 6" in printed and "±" in printed


def test_no_message_has_a_character_that_cp1252_lacks():
    lacking = []
    for path in Path(sl.__file__).parent.rglob("*.py"):
        source = path.read_text("utf-8")
        nodes = [] if source.isascii() else list(ast.walk(ast.parse(source)))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        values = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
        texts = (value for value in values if isinstance(value, str))
        lacking += [text for text in texts if len(text.encode("cp1252", "ignore")) < len(text)]
    assert lacking == []
