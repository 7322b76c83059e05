"""A PDF's signs, scripts, lines and words come out as they are printed."""

import pytest
from papers import column, pdf, put

from nexa_ds.ingest.papers.pdf import read_pdf
from nexa_ds.ingest.streams import UNKNOWN

PROSE = [
    "Yeast was grown in flasks that stood on a",
    "shaker in a dark room, and the flasks were",
    "weighed each morning before they were fed.",
]
BAR, BLOT = "60 230 480 55 re f", "0 0 600 90 re 0 0 90 700 re 300 350 300 350 re f"
# Each character of the font /S draws another sign, as in a publisher's symbol font.
DRAWN = {
    "\2": BAR,
    "\t": BAR,
    "2": BAR,
    "e": BAR,
    "5": "40 130 520 55 re 40 330 520 55 re f",
    "\3": BLOT,
    "7": BLOT,
}
# The font /G is the standard Symbol, with a map that gives these for its minus, ±, μ, <, × and α.
MISNAMED = {"\x2d": "2", "\xb1": "6", "m": "m", "<": ",", "\xb4": "3", "a": "\U0001d6fc"}
MISNAMED |= {"\xae": "\ue103", "\xaf": "\ue104"}  # and /L is Times, with private codes for its fi and fl
MISNAMED["\0"] = "\0"


def _stream(content):
    return f"<</Length {len(content)}>>stream\n{content}\nendstream"


def with_symbol_fonts(page):
    """A PDF of one page, with four more fonts. PDFium rebuilds its cross-reference table, which is out of date."""
    names = {code: f"g{ord(code)}" for code in DRAWN}
    procedures = "".join(f"/{name} {100 + ord(code)} 0 R" for code, name in names.items())
    differences = " ".join(f"{ord(code)}/{name}" for code, name in names.items())
    fonts = (
        f"/S<</Type/Font/Subtype/Type3/FontBBox[0 0 600 700]/FontMatrix[.001 0 0 .001 0 0]/CharProcs<<{procedures}>>"
        f"/Encoding<</Differences[{differences}]>>/FirstChar 0/LastChar 127/Widths[{'600 ' * 128}]>>"
        "/G<</Type/Font/Subtype/Type1/BaseFont/Symbol/ToUnicode 99 0 R>>"
        "/Z<</Type/Font/Subtype/Type1/BaseFont/Symbol/Encoding<</Differences[0/minus]>>"  # TeX's minus, nearly no width
        "/FirstChar 0/LastChar 0/Widths[50]/ToUnicode 99 0 R>>"
        "/L<</Type/Font/Subtype/Type1/BaseFont/Times-Roman/Encoding<</Differences[174/fi/fl]>>/ToUnicode 99 0 R>>"
    )
    objects = {100 + ord(code): f"600 0 0 0 600 700 d1 {path}" for code, path in DRAWN.items()}
    pairs = " ".join(f"<{ord(code):02x}> <{claimed.encode('utf-16-be').hex()}>" for code, claimed in MISNAMED.items())
    objects[99] = f"begincmap {len(MISNAMED)} beginbfchar {pairs} endbfchar endcmap"
    added = "".join(f"{number} 0 obj\n{_stream(content)}\nendobj\n" for number, content in objects.items())
    whole = pdf(page).replace(b"/Font<<", b"/Font<<" + fonts.encode())
    return whole.replace(b"xref\n0 ", added.encode() + b"xref\n0 ")


def line(y, *runs):
    """Runs that follow each other: a text, or a text and the operators that set its font."""
    runs = [(run, "/R 10 Tf") if isinstance(run, str) else run for run in runs]
    shown = "".join(f"0 Ts {font} <{text.encode('latin-1').hex()}> Tj " for text, font in runs)
    return f"BT 50 {y} Td {shown}0 Ts ET\n".encode()


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "paper.pdf").write_bytes(content)
        return read_pdf(path, path, print)

    return read


@pytest.mark.parametrize(
    ("font", "code", "before", "after", "expected"),
    [
        ("S", "\2", "from ", "2.4", "from −2.4"),
        ("S", "\t", "from ", "80", "from −80"),
        ("S", "2", "from ", "0.3", "from −0.3"),
        ("S", "e", "from 10", "20", "from 10–20"),
        ("S", "5", "at n", "12", "at n=12"),
        ("S", "52", "at r", "0.6", "at r=−0.6"),
        ("G", "\x2d", "from ", "7", "from −7"),
        ("G", "\xb1", "at 4.1", "0.2", "at 4.1±0.2"),
        ("G", "m", "at 5 ", "m", "at 5 μm"),
        ("G", "<", "at p", "0.05", "at p<0.05"),
        ("G", "\xb4", "at 2", "10", "at 2×10"),
        ("G", "a", "at 2", "", "at 2α"),
        ("L", "\xae", "at a ", "xed rate", "at a fixed rate"),
        ("L", "\xaf", "at a ", "at rate", "at a flat rate"),
    ],
)
def test_a_sign_is_told_by_its_shape(read, font, code, before, after, expected):
    page = line(700, f"The readings ran {before}", (code, f"/{font} 10 Tf"), f"{after} in every flask.")
    record = read(with_symbol_fonts(page))
    assert (record.value, record.doubts) == (f"The readings ran {expected} in every flask.", [])


@pytest.mark.parametrize("code", ["\3", "7"])
def test_a_glyph_that_cannot_be_told_is_marked_and_counted(read, code):
    blot = (code, "/S 10 Tf")
    record = read(with_symbol_fonts(line(700, "The dose was 4", blot, "5 units, and later 6", blot, "1 units.")))
    assert record.value == f"The dose was 4{UNKNOWN}5 units, and later 6{UNKNOWN}1 units."
    assert [doubt.cause for doubt in record.doubts] == ["unreadable glyph"] * 2
    assert [record.value.count(doubt.written) for doubt in record.doubts] == [1, 1]


def test_scripts_keep_their_signs_and_may_start_a_line(read):
    raised = "/R 7 Tf 4 Ts"
    page = line(700, "The rate of loss was 10", ("2", "/S 7 Tf 4 Ts"), ("3", raised), " for")
    page += line(688, ("14", raised), "C in all of the flasks.")
    assert read(with_symbol_fonts(page)).value == "The rate of loss was 10^{−3} for ^{14}C in all of the flasks."


@pytest.mark.parametrize(("mass", "rest"), [("1", "H spectra, as were the plates."), ("195", "Pt NMR.")])
def test_a_script_that_starts_a_line_stays_apart_from_the_line_before(read, mass, rest):
    page = (
        f"BT /R 10 Tf 50 700 Td (The flasks were all looked at with care in) Tj /R 5 Tf 0 -4 Td ({mass}) Tj "
        f"/R 10 Tf {2.8 * len(mass)} -6 Td ({rest}) Tj ET"
    )
    expected = f"The flasks were all looked at with care in ^{{{mass}}}{rest}"
    assert read(pdf(page.encode())).value == expected


@pytest.mark.parametrize(
    ("font", "kern", "expected"), [("7 Tf 4 Ts", 500, "cm^{−1}"), ("10 Tf", 500, "cm−1"), ("10 Tf", 900, "cm− 1")]
)
def test_a_minus_without_a_width_is_followed_by_a_space_only_if_one_is_printed(read, font, kern, expected):
    page = f"BT 50 700 Td /R 10 Tf (The band was at 705 cm) Tj /Z {font} <00> Tj /R {font} [-{kern} (1)] TJ ET"
    assert read(with_symbol_fonts(page.encode())).value == f"The band was at 705 {expected}"


@pytest.mark.parametrize(("before", "over", "under"), [("a = ", "1", "2"), ("2 (", "n", "k")])
def test_a_fraction_in_a_line_is_no_pair_of_scripts(read, before, over, under):
    page = line(700, f"The share was set to {before}", (over, "/R 7 Tf 4 Ts"), (under, "/R 7 Tf -3 Ts"), " for all.")
    assert read(pdf(page)).value == f"The share was set to {before}\\frac{{{over}}}{{{under}}} for all."


@pytest.mark.parametrize(
    "lines",
    [
        ["IR: 3418.2, 2505.3, 2360.6, 2342.0,", "1652.1, 1613.8, 1596.9, 1576.7."],
        ["C, 26.53; H, 3.65; N, 1.41. Found:", "C, 26.34; H, 3.79; N, 1.11."],
        ["12 14 16 18 20 22 24 26 28 30 32 34 36 38 40 42"] * 2 + [text.lower() * 2 for text in PROSE],
    ],
)
def test_small_print_of_numbers_stays_if_it_is_sentences_and_goes_if_it_is_a_table(read, lines):
    page = b"".join(column(50, 760 - 50 * number, PROSE) for number in range(10))
    page += b"".join(put(50, 250 - 9 * number, text, 8) for number, text in enumerate(lines))
    page += put(50, 180, "A 1.5 (1.2, 1.9) 2.5 (2.1, 2.8)", 8) + put(50, 171, "B 3.5 (3.2, 3.9) 4.5 (4.1, 4.8)", 8)
    assert read(pdf(page)).value.split("\n\n") == [" ".join(PROSE)] * 10 + [" ".join(lines)]


def test_a_thin_space_parts_a_number_from_its_unit(read):
    page = b"BT /R 10 Tf 50 700 Td [(The 3D scan was made after 12) -130 (months.)] TJ ET"
    assert read(pdf(page)).value == "The 3D scan was made after 12 months."


@pytest.mark.parametrize(
    "runs",
    [
        ("then counted by T", ("ALLYMAN", "/R 8 Tf"), ", a new tool,"),
        ("then by ", ("COUNTING MACHINES", "/R 7.5 Tf"), " of our own"),
    ],
)
def test_small_capitals_stay_in_their_paragraph(read, runs):
    page = line(700, "The cells were first fixed on glass and") + line(688, *runs)
    page += line(676, "in a single pass over all of the slides.")
    middle = "".join(run if isinstance(run, str) else run[0] for run in runs)
    expected = f"The cells were first fixed on glass and {middle} in a single pass over all of the slides."
    assert read(pdf(page)).value == expected


@pytest.mark.parametrize(("x", "step", "size"), [(25, 5, 10), (310, 5, 7), (25, 10, 7)])
def test_numbers_on_some_lines_are_left_out(read, x, step, size):
    lines = [f"the flask called {name} was weighed and fed" for name in "abcdefghij" * 3]
    lines[6], lines[12] = "15 flasks of them were weighed and fed", "the flasks that were fed came to 20"
    page = b""
    for number, text in enumerate(lines, 1):
        y = 700 - 12 * number
        drawn = [put(50, y, text), put(x, y, str(number), size) if number % step == 0 else b""]
        page += b"".join(drawn if x > 50 else reversed(drawn))
    assert read(pdf(page)).value == " ".join(lines)


def test_numbers_that_start_lines_of_the_text_stay(read):
    lines = [
        text
        for dose in (5, 10, 15, 20)
        for text in ("and then one more group of mice got", f"{dose} grams of it daily")
    ]
    assert read(pdf(column(50, 700, lines))).value == " ".join(lines)


@pytest.mark.parametrize("title", ["References", "Reference"])
@pytest.mark.parametrize("heading", ["Appendix B: The 2021 harvest", "Flasks lost in 1998"])
def test_a_heading_with_a_year_ends_the_references(read, title, heading):
    entries = [f"[{number}] B. Baker. On yeast. Bread, 200{number}." for number in range(1, 5)]
    page = column(50, 760, PROSE) + put(50, 700, title, 12, "B") + column(50, 680, entries)
    page += put(50, 600, heading, 12, "B") + column(50, 580, PROSE)
    assert read(pdf(page)).value.split("\n\n") == [" ".join(PROSE), f"## {heading}", " ".join(PROSE)]


def test_a_section_called_reference_stays(read):
    lines = ["Reads were aligned to the genome of 2013,", "with its repeats masked before the run."]
    page = column(50, 760, PROSE) + put(50, 700, "2 Reference", 12, "B") + column(50, 680, lines)
    assert read(pdf(page)).value.split("\n\n") == [" ".join(PROSE), "## 2 Reference", " ".join(lines)]


@pytest.mark.parametrize(
    ("elsewhere", "head", "tail", "expected"),
    [
        ("periodic", "periodic", "ally", "periodically"),
        ("counter", "counter", "acted", "counteracted"),
        ("detect and able", "detect", "able", "detectable"),
        ("dose and dependent", "dose", "dependent", "dose-dependent"),
        ("follow-up", "follow", "up", "follow-up"),
    ],
)
def test_a_hyphen_at_the_end_of_a_line(read, elsewhere, head, tail, expected):
    lines = [f"We wrote {elsewhere} there, and then {head}-", f"{tail} on the label of each flask."]
    assert f" then {expected} on " in read(pdf(column(50, 700, lines))).value


def test_a_paragraph_goes_on_after_an_initial_and_past_an_abstract_drawn_later(read):
    begun = ["The flasks were shaken for a week or two", "and then all were seeded with cells of S."]
    first = column(50, 100, begun) + column(50, 700, PROSE)
    second = column(50, 700, ["pombe from the stock in the cold room."])
    assert read(pdf(first, second)).value.split("\n\n") == [
        " ".join(begun) + " pombe from the stock in the cold room.",
        " ".join(PROSE),
    ]
