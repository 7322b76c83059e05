"""Exports of references: RIS, BibTeX, Web of Science and MEDLINE."""

import pytest
from papers import LATEX, Made, write

from nexa_ds.ingest.readers.formats import read_records
from nexa_ds.ingest.source import Source, format_of
from nexa_ds.ingest.streams import Broken, Record, Unusable, open_bytes

SALT = "# Salt in soil\n\n## Abstract\n\nYield fell by 5% at -3 °C (p<0.05, n>9)."
EXPORTS = {
    "a.ris": "Provider: A\n\n1.\nTY  - JOUR\nT1  - Salt in soil\nAU  - Li\nN2  - Yield fell by 5%\n"
    "at -3 °C (p<0.05, n>9).\nKW  - a\nb\nER  - \n\n2.\nTY  - BOOK\nTI  - Sand\nAB  - [No abstract available]\nER  -",
    "b.ris": "TY  - JOUR\nTI  - Salt in soil\nAB  - Yield fell by 5%\nAB  - at -3 &deg;C (p&lt;0.05, n>9).\n"
    "AB  - Copyright of Soil is the property of Us.\nER  - \nTY  - JOUR\nTI  - Sand\nER  - \n",
    "a.ciw": "FN Web of Science\nVR 1.0\nPT J\nAU Li\n   Wu\nTI Salt in\n   soil\nAB Yield fell by 5% at\n"
    "   -3 °C (p<0.05, n>9).\nER\n\nPT J\nTI Sand\nER\n\nEF",
    "a.nbib": "\nPMID- 1\nTI  - Salt in soil\nAB  - Yield fell by 5% at\n      -3 °C (p<0.05, n>9).\nFAU - Li,\n"
    "      Wu\n\nPMID- 2\nTI  - Sand\n",
    "a.bib": '% Encoding: UTF-8\n@string{s = "Salt in {soil}"}\n@ARTICLE{a,\n Title = s, note={1}, note={2},\n'
    " Abstract = {Yield fell by 5% at\n  -3 °C (p<0.05, n>9).},\n}\n@book{a, title = {Sand}}\n",
}


@pytest.fixture
def notices():
    return []


@pytest.fixture
def read(tmp_path, notices):
    def read(name, content):
        file = write(tmp_path, {name: content}) / name
        with open_bytes(file) as (stream, _):
            return list(read_records(Source(file, format_of(file, {})[0], ""), stream, (), None, notices.append))

    return read


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize(("suffix", "encoding", "end"), [("", "utf-8", "\n"), (".txt", "utf-16", "\r\n")])
def test_an_entry_with_an_abstract_is_a_document(read, notices, name, suffix, encoding, end):
    records = read(name + suffix, EXPORTS[name].replace("\n", end).encode(encoding))
    assert [record.value for record in records] == [SALT]
    assert len(notices) == 1 and "1 of 2 entries for having no abstract, such as 'Sand' (line" in notices[0]


@pytest.mark.parametrize(
    "text", ["An example:\nTY  - JOUR\nAB  - So.\nER  -", "@cache(size)\ndef f(): ...", "1.\n\n2."]
)
def test_a_text_that_is_no_export_stays_whole(read, text):
    assert read("notes.txt", text) == [Record(1, text)]


@pytest.mark.parametrize("gap", [" - ", "\xa0\xa0-\xa0", "  – "])
def test_tags_as_a_web_page_or_a_word_processor_leaves_them(read, gap):
    entry = "TY|JOUR\nTI|Salt\nAU|Li\nAB|It has an\nOR -2.3 here.\nER|\n".replace("|", gap)
    assert read("a.txt", entry) == [Record(1, "# Salt\n\n## Abstract\n\nIt has an OR -2.3 here.")]


@pytest.mark.parametrize("entry", ["TY  - JOUR\nAB  - So.\nER  -\n", "@misc{a, abstract={So.}}\n"])
def test_text_between_entries_is_named(read, notices, entry):
    assert len(read("a.txt", f"{entry}My own remark\n{entry}")) == 2
    assert "1 line(s) that belong to no entry, such as 'My own remark'" in notices[0]


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (r"5\% or 6% \& 7 & a_b", "5% or 6% & 7 & a_b"),
        (r"{\textminus}4, \textminus 5 \pm 2, 10--20, 10\,000", "−4, −5 ± 2, 10–20, 10 000"),
        (r"~5 and 10~20, Fig.~3, 5~mm, {\textasciitilde}7, \~{}8", "~5 and 10~20, Fig. 3, 5 mm, ~7, ~8"),
        (r"M{\"u}ller, \v{S}, na\"{\i}ve, \ss{}, 6 \textmu m", "Müller, Š, naïve, ß, 6 \u00b5m"),
        (r"CO\textsubscript{2}, 10\textsuperscript{\textminus3}, 10^{4}", "CO_{2}, 10^{−3}, 10^{4}"),
        (r"$\frac{1}{2} \pm 10^{-3}$ costs \$5, or $6 to $7", r"$\frac{1}{2} \pm 10^{-3}$ costs $5, or $6 to $7"),
        (r"$\pm$0.1\% in In\textsubscript{x}{Ga}", r"$\pm$0.1% in In_{x}Ga"),
        (r"\emph{{E}. coli} {\it in} {DNA} {[}1]", "E. coli in DNA [1]"),
        (r"H{\textless}sub{\textgreater}2{\textless}/sub{\textgreater}O, N<inf>2</inf>", "H_{2}O, N_{2}"),
        (r"5 \textpm{} 1 \textdegree{}C, 2\texttimes3, \textgreater 4", "5 ± 1 °C, 2×3, >4"),
    ],
)
def test_latex_in_a_field_becomes_text(read, written, text):
    assert read("a.bib", f"@misc{{a, abstract = {{{written}}}}}") == [Record(1, f"## Abstract\n\n{text}")]


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ('<jats:p id="a">10<jats:sup>-3</jats:sup> e<sup>x<sub>2</sub></sup></jats:p>', "10^{-3} e^{x_{2}}"),
        ("The mean 2<u>3 at 4<b>5, <i>in situ</i>", "The mean 2<u>3 at 4<b>5, in situ"),
        ("5 <u>+</u> 2<br/>6", "5 ± 2 6"),
        ("p&amp;lt;0.05, n&GreaterEqual;3, &#x2212;4, R&amp;D &notit;", "p<0.05, n≥3, −4, R&D &notit;"),
    ],
)
def test_html_in_a_field_becomes_text(read, written, text):
    assert read("a.ris", f"TY  - JOUR\nAB  - {written}\nER  -") == [Record(1, f"## Abstract\n\n{text}")]


@pytest.mark.parametrize("opening", ["", "\ufeff", "Provider: A\n"])
def test_files_that_were_joined_without_a_line_end(read, notices, opening):
    records = read("a.ris", f"TY  - JOUR\nAB  - One.\nER  - {opening}TY  - JOUR\nAB  - Two.\nER  - \n")
    assert [record.value for record in records] == ["## Abstract\n\nOne.", "## Abstract\n\nTwo."] and not notices


@pytest.mark.parametrize("command", ["\\qtyrange", "\\nicefrac"])
def test_an_unknown_command_is_kept_and_counted(read, command):
    (record,) = read("a.bib", f"@misc{{a, abstract = {{From {command}{{10}}{{20}} on}}}}")
    assert record.value.endswith(f"From {command}{{10}}{{20}} on")
    assert record.doubts == ((f"unknown command {command}", command),)


@pytest.mark.parametrize(
    ("name", "whole", "cut"),
    [
        ("a.ris", "TY  - JOUR\nAB  - So.\nER  -\n", "TY  - JOUR\nAB  - It is 1\n"),
        ("a.ciw", "PT J\nAB So.\nER\n", "PT J\nAB It is 1\n"),
        ("a.bib", "@misc{a,\nabstract={So.}\n}\n", "@misc{b,\nabstract={It is 1\n"),
    ],
)
def test_a_cut_entry_is_broken_and_costs_no_other(read, name, whole, cut):
    records = read(name, cut + whole + cut)
    assert [(type(one), one.line) for one in records] == [(Broken, 1), (Record, 3), (Broken, 6)]


def test_a_file_of_another_format_is_named(read):
    with pytest.raises(Unusable, match="Export it as RIS"):
        read("a.ris", "<html>Please log in</html>")


def test_a_bibliography_is_data_only_away_from_latex_and_refuses_nothing(tmp_path):
    files = {"paper/main.tex": LATEX % ("", "Sand is dry."), "paper/refs.bib": "@misc{a, abstract={Cited.}}"}
    files |= {"bare.bib": "@misc{a, title={A}}\n@misc{b, title={B", "savedrecs.txt": EXPORTS["a.ris"]}
    lab = write(tmp_path / "lab", files)
    made = Made([lab], tmp_path / "corpus")
    assert sorted(made.texts) == [SALT, "Sand is dry."]
    assert "beside main.tex" in str(made.account["refs.bib"]) and "has an abstract" in str(made.account["bare.bib"])
    assert Made([lab / "paper/refs.bib"], tmp_path / "named").texts == ["## Abstract\n\nCited."]
