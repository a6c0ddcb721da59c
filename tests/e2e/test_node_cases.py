"""ONNX's own node tests, and the page that reports on them."""

import pytest

from node_cases import all_cases, all_nodes, check_case, gap_of, operator_table
from operators_page import operator_sections
from programs import ROOT

FIRST_LETTERS = "abcdefghijklmnopqrstuvwxyz"


@pytest.mark.parametrize("letter", FIRST_LETTERS)
def test_cases_pass_or_are_refused_for_a_known_reason(letter):
    """Making the cases takes seconds, so that waits until they run, and they come in groups."""
    failures = []
    for case in all_cases():
        if case.name.lower().startswith(f"test_{letter}"):
            try:
                check_case(case)
            except AssertionError as failure:
                failures.append(f"{case.name}: {failure}")
    assert not failures, "\n".join(failures)


def test_nearly_every_standard_operator_has_a_case_that_must_pass():
    tried = {node.op_type for case in all_cases() if not gap_of(case) for node in all_nodes(case.model.graph)}
    standard = {name for domain, name in operator_table() if not domain}
    assert len(standard & tried) >= 0.9 * len(standard)


def test_the_page_lists_the_table():
    assert operator_sections() in (ROOT / "docs" / "operators.md").read_text(), "run `make operators-page`"
