"""The fidelity benchmark's scorer tells right from marked from wrong."""

import pytest
from fidelity_scores import paragraphs, score_cells, score_numbers

BEFORE, AFTER = "The change among the treated seedlings was", "by the end of the second summer."
CITED = '<sup><xref ref-type="bibr">7</xref></sup>'
MATH = "<inline-formula><math><msup><mn>10</mn><mn>4</mn></msup></math></inline-formula>"


def verdicts(source, text):
    jats = f"<article><body><p>{BEFORE} {source} {AFTER}</p></body></article>"
    return [finding.verdict for finding in score_numbers(paragraphs(jats.encode()), text)]


@pytest.mark.parametrize(
    ("source", "got", "expected"),
    [
        ("−4.18", "- 4.18", ["right"]),
        ("−4.18", "\ufffd4.18", ["marked"]),
        ("−4.18", "4.18", ["wrong"]),
        ("4.18", "-4.18", ["wrong"]),
        ("4.18", "418", ["wrong"]),
        ("4.18", "", ["wrong"]),
        ("4.18", "35 4.18", ["wrong"]),
        ("= .05", "= 05", ["wrong"]),
        ("&lt; 0.05", "> 0.05", ["wrong"]),
        ("30–40%", "30 - 40 %", ["right"]),
        ("30–40%", "3040%", ["wrong"]),
        ("12\u2009000", "12000", ["right"]),
        ("8 ± 2", "8 6 2", ["right", "wrong"]),
        ("3 × 10<sup>−5</sup>", "3×10⁻⁵", ["right", "right"]),
        ("3 × 10<sup>−5</sup>", "3 × 10-5", ["right", "wrong"]),
        (MATH, "${10}^{4}$", ["right"]),
        (MATH, "104", ["wrong"]),
        (f"25{CITED}", "25^{7}", ["right"]),
        (f"25{CITED}", "257", ["wrong"]),
        ("CO<sub>2</sub> and IL-6", "CO2 and IL-6", []),
    ],
)
def test_a_number_is_judged_with_its_sign_exponent_and_range(source, got, expected):
    assert verdicts(source, f"{BEFORE} {got} {AFTER}") == expected


def test_a_number_is_found_by_its_words_and_not_by_its_value():
    assert verdicts("4.18", "Another passage altogether has 4.18 in it.") == ["missing"]
    assert verdicts("4.18", f"{BEFORE} 4.18\n\nA caption that interrupts.\n\n{AFTER}") == ["right"]


@pytest.mark.parametrize("is_html", [False, True])
def test_a_cell_is_right_only_under_its_heading(is_html):
    table = b"""<table><tr><th>Site</th><th>Rain</th><th>Snow</th></tr>
        <tr><td rowspan="2">Ridge</td><td></td><td>5</td></tr> <tr><td colspan="2">9</td></tr>
        <tr><td colspan="3">Lowland</td></tr></table>"""

    def lost(rows):
        findings = score_cells(table, is_html, f"| Site | Rain | Snow |\n{rows}\n| Lowland |")
        return [finding.written for finding in findings if finding.verdict != "right"]

    assert lost("| Ridge | | 5 |\n| Ridge | 9 | 9 |") == []
    assert lost("| Ridge | 5 |\n| 9 |") == ["5", "Ridge", "9", "9"]
