"""What JATS, PubMed, TEI and HTML say comes out with the same numbers, each under its heading."""

import io
import re
from pathlib import Path

import pytest
from papers import Made, write

from nexa_ds import InputError
from nexa_ds.ingest.papers import jats, web

PICTURE = "picture in place of a sign or formula"
PARTED = "digits that only markup keeps apart"


def xml(content):
    return list(jats.read_xml(io.BytesIO(content.encode()), Path("a.xml"), lambda notice: None))


def article(body):
    return xml(f'<!DOCTYPE article SYSTEM "a.dtd"><article xmlns:o="urn:oasis"><body>{body}</body></article>')[0]


def tei(body):
    return xml(f"<TEI><text><body>{body}</body></text></TEI>")[0]


def page(body, encoding=None):
    content = body if isinstance(body, bytes) else body.encode()
    return web.read_html(io.BytesIO(content), Path("a.html"), encoding, lambda notice: None)


def causes(record):
    assert all(doubt.written and doubt.written in record.value for doubt in record.doubts)
    return [doubt.cause for doubt in record.doubts]


HEAD = "<tr><th>Soil</th><th>pH</th><th>Yield</th></tr>"
TABLES = {
    "empty cells": ("<tr><td></td><td>6</td><td></td></tr>", "| | 6 | |"),
    "row span": (
        '<tr><td>Clay</td><td rowspan="2">6</td><td>1</td></tr><tr><td>Sand</td><td>2</td></tr>',
        "| Clay | 6 | 1 |\n| Sand | 6 | 2 |",
    ),
    "column span": ('<tr><td colspan="2">All</td><td>3</td></tr>', "| All | All | 3 |"),
    "span over an empty row": (
        '<tr><td rowspan="2">Clay</td><td>6</td><td>1</td></tr><tr></tr><tr><td>Sand</td><td>7</td><td>2</td></tr>',
        "| Clay | 6 | 1 |\n| Clay | | |\n| Sand | 7 | 2 |",
    ),
    "spans end with their group": (
        '<tbody><tr><td rowspan="0">Clay</td><td rowspan="9">6</td><td>1</td></tr><tr><td>2</td></tr></tbody>'
        "<tbody><tr><td>Sand</td><td>7</td><td>3</td></tr></tbody>",
        "| Clay | 6 | 1 |\n| Clay | 6 | 2 |\n| Sand | 7 | 3 |",
    ),
    "foot first": (
        '<tfoot><tr><td colspan="99">Dry.</td></tr></tfoot><tbody><tr><td>Clay</td><td>6</td><td>1</td></tr></tbody>',
        "| Clay | 6 | 1 |\n| Dry. |",
    ),
    "lines in a cell": (
        "<tr><td><p>Wet</p><p>clay</p></td><td><p>6</p><p>7</p></td><td>4<BREAK/>-2</td></tr>",
        "| Wet clay | 6; 7 | 4; -2 |",
    ),
    "inner table": (
        "<tr><td>Clay</td><td><table><tr><td>5</td><td>6</td></tr><tr><td>7</td><td>8</td></tr></table></td>"
        "<td>1</td></tr>",
        "| Clay | [5; 6] [7; 8] | 1 |",
    ),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(("read", "line_break"), [(article, "break"), (page, "br")])
def test_each_value_stays_under_its_heading(read, line_break, name):
    rows, right = TABLES[name]
    record = read(f"<table><thead>{HEAD}</thead>{rows.replace('BREAK', line_break)}</table>")
    assert (record.value, causes(record)) == (f"| Soil | pH | Yield |\n{right}", [])


def test_an_oasis_table_places_its_cells_by_name():
    record = article("""<table-wrap><label>Table 4.</label><caption><p>Soils.</p></caption><alternatives><graphic/>
      <o:table><o:tgroup cols="3"><o:colspec colname="a"/><o:colspec colname="b"/><o:colspec colname="c" colnum="3"/>
      <o:spanspec spanname="both" namest="b" nameend="c"/>
      <o:thead><o:row><o:entry morerows="1">Soil</o:entry><o:entry spanname="both">Year</o:entry></o:row>
        <o:row><o:entry>1</o:entry><o:entry>2</o:entry></o:row></o:thead>
      <o:tbody><o:row><o:entry colname="c">9</o:entry></o:row>
        <o:row><o:entry namest="a" nameend="b">All</o:entry><o:entry>8</o:entry></o:row>
      </o:tbody></o:tgroup></o:table></alternatives></table-wrap>""")
    assert record.value == "Table 4: Soils.\n\n| Soil | Year | Year |\n| Soil | 1 | 2 |\n| | | 9 |\n| All | All | 8 |"
    assert causes(record) == []


def test_a_page_s_tables_keep_captions_and_drop_hidden_cells_and_layout():
    inner = f"<table><caption>Soils</caption>{HEAD}<tr><td hidden>0<td>Clay<td><ul><li>6<li>7</ul><td>1</table>"
    record = page(f"<table><tr><td><p>Before.</p>{inner}</td></tr></table>")
    assert record.value == "Before.\n\nSoils\n\n| Soil | pH | Yield |\n| Clay | • 6 • 7 | 1 |"


def test_a_table_that_opens_on_a_click_is_read():
    assert page(f'<div style="display:none"><table>{HEAD}</table></div>').value == "| Soil | pH | Yield |"


def test_a_table_that_is_made_of_roles_keeps_its_columns_and_its_footer():
    head = '<div role="row"><span role="columnheader" aria-colspan="2">Day</span><span role="cell">All</span></div>'
    row = '<div role="row"><span role="cell">1</span><span role="cell"></span><span role="cell">3</span></div>'
    figure = f'<figure><div role="table">{head}{row}</div><footer>As losses.</footer></figure><footer>Us</footer>'
    assert page(figure).value == "| Day | Day | All |\n| 1 | | 3 |\n\nAs losses."


def test_content_that_is_named_like_a_page_s_furniture_stays():
    section = '<section id="navigation">By stars.</section><div id="menu">Home</div>'
    text = "Terns fly from one pole to the other, and back."
    assert page(f'<div class="with sidebar"><p>{text}</p>{section}</div>').value == f"{text}\n\nBy stars."


def test_the_paper_s_title_wins_over_the_site_s():
    assert page('<title>Journal | Clay</title><meta name="citation_title" content="Clay"><p>A.').value == "# Clay\n\nA."


def tokens(text):
    """MathML in which each word between two tags or spaces is a number, a name or an operator."""

    def token(word):
        kind = "mn" if word[1].isdigit() else "mi" if word[1].isalpha() else "mo"
        return f"<{kind}>{word[1]}</{kind}>"

    return re.sub(
        r"<(?:mtext|cn|annotation)\b.*?</\w+>|<[^>]*>|([^<\s]+)", lambda one: token(one) if one[1] else one[0], text
    )


FORMULAS = {
    "<mmultiscripts> C <mprescripts/> 6 14 </mmultiscripts>": "{}_{6}^{14}C",
    "<mmultiscripts> U <none/> + <mprescripts/><none/> 235 </mmultiscripts>": "{}^{235}U^{+}",
    "<mmultiscripts> R 1 <none/><none/> 2 </mmultiscripts>": "R_{1}{}^{2}",
    "<mfenced><mfrac linethickness='0'> n 2 </mfrac></mfenced>": r"\binom{n}{2}",
    "( <mrow><mfrac linethickness='0.0pt'> 5 3 </mfrac></mrow> )": r"\binom{5}{3}",
    "<mfrac linethickness='0'> 5 3 </mfrac>": r"\genfrac{}{}{0pt}{}{5}{3}",
    "( <mfrac linethickness='0.5pt'> 5 3 </mfrac> )": r"(\frac{5}{3})",
    "<msup><mrow> a + b </mrow> 2 </msup>": "{a+b}^{2}",
    "<msup><msup> x 2 </msup> 3 </msup>": "{x^{2}}^{3}",
    "<mroot> 8 3 </mroot><msqrt> 2 x </msqrt>": r"\sqrt[3]{8}\sqrt{2x}",
    "<menclose notation='updiagonalstrike'> 2 </menclose> 3": r"\cancel{2}3",
    "4 <menclose> 12 </menclose>": r"4\enclose{longdiv}{12}",
    "1 <mspace width='1em'/> 2 <mspace/> 3 <mtext>&#160;</mtext> 4": r"1\quad 2\,3\,4",
    "2 &#x2062; 3 &#x2062; x <mphantom> 0 </mphantom>": r"2\,3x",
    "x <mtext> if </mtext> y": r"x\text{ if }y",
    "<mfenced separators=''> 1 2 </mfenced><mfenced separators=';,'> 1 2 3 4 </mfenced>": r"(1\,2)(1;2,3,4)",
    "<mover> 1 ¯ </mover><mover> = def </mover>": r"\bar{1}\overset{\mathrm{def}}{=}",
    "<maction selection='2'> 1 2 </maction>": "2",
    "<mtable><mlabeledtr><mtd> 9 </mtd><mtd> 1 </mtd><mtd> 2 </mtd></mlabeledtr></mtable>": (
        r"\begin{matrix}1 & 2\end{matrix}"
    ),
    "<mstack> 12 <msrow> + 3 </msrow><msline/> 15 </mstack>": r"\begin{matrix}12 \\ +3 \\ \hline \\ 15\end{matrix}",
    "<semantics> 7 <annotation encoding='text/plain'>seven</annotation></semantics>": "7",
    "<apply><times/><cn>2</cn><apply><minus/><cn>5</cn><cn>3</cn></apply></apply>": r"2\times (5-3)",
    "<apply><max/><cn type='e-notation'>2<sep/>-3</cn><cn>4</cn></apply>": r"\operatorname{max}(2\times 10^{-3}, 4)",
}


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("read", [article, page])
def test_mathml_becomes_latex(read, formula):
    record = read(f"<p><math>{tokens(formula)}</math></p>")
    assert (record.value, causes(record)) == (f"${FORMULAS[formula]}$", [])


SENTENCES = [
    (
        article,
        "<math><mnew><mn>1</mn><mn>2</mn></mnew></math>",
        r"$\operatorname{mnew}(1, 2)$",
        ["unknown MathML <mnew>"],
    ),
    (article, "by <minus/>4", "by \ufffd4", ["unknown element <minus>"]),
    (article, "1<odd>2</odd> g", "1 2 g", [PARTED, "unknown element <odd>"]),
    (article, "5&upto;9 &plusmn; &AMP;", "5&upto;9 ± &", ["unknown entity &upto;"]),
    (article, "5<inline-graphic/>2", "5\ufffd2", [PICTURE]),
    (article, "So<disp-formula><label>1</label><graphic/></disp-formula>2", "So\n\ufffd\n2", [PICTURE]),
    (article, "<inline-formula>2<math><mi>x</mi></math>+<math><mn>1</mn></math></inline-formula>", "2$x$+$1$", []),
    (article, "<inline-formula><inline-graphic/><tex-math>$x$</tex-math></inline-formula>", "$x$", []),
    (article, "is <strike>not </strike>safe", "is ~~not~~ safe", ["struck-out text"]),
    (article, "of 20<sup><xref>3</xref></sup>", "of 20 [3]", ["citation right after a number"]),
    (article, "in 2019.<xref>12</xref>", "in 2019. [12]", []),
    (article, "a m<xref><sup>2</sup></xref><sup>,</sup><xref><sup>4</sup></xref>", "a m [2,4]", []),
    (article, "5×10<sup><xref>6</xref></sup>", "5×10^{6}", ["exponent that links like a citation"]),
    (article, "<bold>0.5</bold><xref>1</xref>", "0.5 1", [PARTED]),
    (article, "1<italic>0</italic><sup>−</sup><sup>3</sup>", "10^{−3}", []),
    (article, "P<overline>1</overline>", r"P$\overline{1}$", []),
    (article, "<list><list-item><label>1)</label><p>5 g</p></list-item></list>", "1) 5 g", []),
    (article, 'soil.<xref ref-type="bibr">1</xref>–<xref ref-type="bibr">3</xref> So', "soil. [1]–[3] So", []),
    (article, 'soil [<xref ref-type="bibr">1</xref>,<xref ref-type="bibr">3</xref>]', "soil [1,3]", []),
    (article, "Run <code>ls -l</code>.", "Run `ls -l`.", []),
    (article, '<code language="R">if (a)\n  b</code>', "```r\nif (a)\n  b\n```", []),
    (article, "<preformat>if a:\n  b</preformat>", "```\nif a:\n  b\n```", []),
    (page, "<del>10</del><ins>20</ins> mg", "~~10~~20 mg", ["struck-out text"]),
    (page, '<span style="text-decoration: line-through">1</span>2', "~~1~~2", ["struck-out text"]),
    (page, '5<img src="a.gif" alt="plusminus">2 or 5<img alt="±">2', "5\ufffd2 or 5±2", [PICTURE]),
    (page, 'So <img alt="\\frac12">', r"So $\frac12$", []),
    (page, '20<sup><a href="#r">3</a></sup>', "20 [3]", ["citation right after a number"]),
    (page, '10<span class="sup">3</span> H<span style="vertical-align:sub">2</span>', "10^{3} H_{2}", []),
    (page, "1<span hidden>0</span>.5", "1 .5", [PARTED]),
    (page, "3<x-dash></x-dash>4", "3\ufffd4", ["unknown element <x-dash>"]),
    (page, "<pre>10<sup>3</sup><br>4</pre>", "```\n10^{3}\n4\n```", []),
    (page, '<span class="MathJax">x2</span><script type="math/tex">x^2</script>', "$x^2$", []),
    (page, '<span class="MathJax">y</span><script type="math/mml"><math><mi>y</mi></math></script>', "$y$", []),
    (page, "a&#1;b&#2;c", "a b c", []),
    (page, '10<span style="position:relative;top:-4.0pt">3</span>', "10^{3}", []),
    (page, 'H<span class="a" style="vertical-align:-.3em">2</span> 1<b style="top:-1px">0</b>', "H_{2} 10", []),
    (page, '10<font style="FONT-SIZE:70%; VERTICAL-ALIGN:top">-5</font>', "10^{-5}", []),
    (article, '5<styled-content style="vertical-align:super">3</styled-content>', "5^{3}", []),
    (tei, '10<hi rend="Superscript">3</hi> O<hi rendition="#sub">2</hi>', "10^{3} O_{2}", []),
    (page, '5 <u>+</u> 2, <span style="text-decoration:underline">&gt;</span>1, <u>a+b</u>', "5 ± 2, ≥1, a+b", []),
    (article, "p <underline>&lt;</underline> 0.05", "p ≤ 0.05", []),
    (page, 'P<span style="text-decoration:overline">1</span>', r"P$\overline{1}$", []),
    (page, '5 <font face="Symbol">m</font>g', "5 μg", ["text in the font Symbol"]),
    (page, "n <span style='font-family:\"Symbol\"'>&#179;</span> 4", "n ≥ 4", ["text in the font Symbol"]),
    (page, 'is <b style="DISPLAY : NONE">not</b> <span style="visibility:hidden">1</span>5', "is 5", []),
    (page, 'In <span class="reference">Table 2</span>, <button>Li</button> is.', "In Table 2, Li is.", []),
    (article, 'In Fig. <xref rid="f"/> it is.', "In Fig. \ufffd it is.", ["reference without its number"]),
    (tei, 'in rats.<ref type="bibr">3,</ref><ref type="bibr">4</ref> So', "in rats. [3,4] So", []),
]


@pytest.mark.parametrize(("read", "markup", "right", "doubts"), SENTENCES)
def test_nothing_joins_or_changes_its_neighbours(read, markup, right, doubts):
    record = read(f"<p>{markup}</p>")
    assert (record.value, causes(record)) == (right, doubts)


def test_a_table_that_is_a_picture_is_a_doubt_and_a_figure_is_none():
    record = article(
        "<fig><caption>A.</caption><graphic/></fig><table-wrap><caption>B.</caption><graphic/></table-wrap>"
    )
    assert (record.value, causes(record)) == ("A.\n\nB.\n\n\ufffd", ["table that is only a picture"])


@pytest.mark.parametrize(
    ("title", "text", "is_kept"),
    [
        ("Reference", "We used the 2013 assembly.", True),
        ("References", "Two electrodes served as such.", True),
        ("References", "Doe J. On clay. Soil 1999.", False),
    ],
)
def test_only_a_list_of_references_is_left_out(title, text, is_kept):
    right = (f"## {title}\n\n{text}\n\n" if is_kept else "") + "## End\n\nLast."
    sections = f"<sec><title>{title}</title><p>{text}</p></sec><sec><title>End</title><p>Last.</p></sec>"
    assert article(sections).value == right
    assert page(f'<section id="reference"><h2>{title}</h2>{text}</section><h2>End</h2>Last.').value == right


@pytest.mark.parametrize("no_label", ["UNLABELLED", "Unlabeled", "UNASSIGNED"])
def test_pubmed_books_and_labels(no_label):
    book = "<PubmedBookArticle><BookDocument><Book><BookTitle>Soils</BookTitle></Book>%s<Abstract>"
    book += '<AbstractText Label="%s">Clay.</AbstractText></Abstract></BookDocument></PubmedBookArticle>'
    books = book % ("", no_label) + book % ("<ArticleTitle>Loam</ArticleTitle>", "Role of pH")
    assert [record.value for record in xml(f"<Set>{books}</Set>")] == [
        "# Soils\n\n## Abstract\n\nClay.",
        "# Loam\n\n## Abstract\n\nRole of pH: Clay.",
    ]


@pytest.mark.parametrize(
    ("head", "text", "saved_as", "flag"),
    [
        ('<meta charset="iso-8859-2">', "Żółć i łąka", "iso-8859-2", None),
        ("<META HTTP-EQUIV=Content-Type CONTENT='text/html; charset=Shift_JIS'>", "土壌の酸性度①", "cp932", None),
        ('<?xml version="1.0" encoding="koi8-r"?>', "Почва", "koi8-r", None),
        ('<!-- <meta charset="koi8-r"> --><meta charset="latin1">', "“naïve”", "cp1252", None),
        ('<meta charset="iso-8859-2">', "Почва", "cp1251", "cp1251"),
        ('<meta charset="iso-8859-2">', "Żółć", "utf-16", None),
        ('<meta charset="iso-8859-2">', "Żółć", "utf-8-sig", None),
        ('<meta charset="iso-8859-2">', "Żółć", "utf-8", None),
        ('<meta charset="no-such">', "5 µm", "cp1252", None),
        ("", "−5 µm", "utf-8", None),
        ("", "“naïve”", "cp1252", None),
    ],
)
def test_a_page_is_read_in_its_encoding(head, text, saved_as, flag):
    assert page(f"{head}<p>{text}</p>".encode(saved_as), flag).value == text


def test_a_page_that_is_not_in_its_stated_encoding_is_refused():
    with pytest.raises(InputError, match=r"a\.html is not valid cp932.*--encoding"):
        page(b'<meta charset="shift_jis"><p>\x81 </p>')


TEI = """<TEI xmlns="http://www.tei-c.org/ns/1.0"><teiHeader><fileDesc><titleStmt><title>Clay</title></titleStmt>
<sourceDesc><biblStruct><title>A journal</title></biblStruct></sourceDesc></fileDesc>
<profileDesc><abstract><div><p><s>It swells.</s><s>It cracks.</s></p></div></abstract></profileDesc></teiHeader>
<text><body><div><head n="2.1.">Water</head><p>By 10<hi rend="superscript">3</hi> in 2019<ref type="bibr">4</ref>.</p>
<formula>w = 2 m<label>(1)</label></formula></div>
<figure><head>Figure 1 .</head><label>1</label><figDesc>Figure 1. Cracks.</figDesc><graphic/></figure>
<figure type="table"><head>Table 1 :</head><label>1</label><figDesc>Mass.</figDesc><table>
<row><cell/><cell cols="2">Day</cell></row><row><cell>Wet</cell><cell>5</cell><cell>4</cell></row></table>
<note>In grams.</note></figure><note place="foot" n="1">Or less.</note></body>
<back><div type="annex"><div><head>Proof</head><p>Plain.</p></div></div>
<div type="references"><listBibl><biblStruct>Doe</biblStruct></listBibl></div></back></text></TEI>"""


def test_tei(tmp_path):
    assert Made(write(tmp_path / "in", {"a.grobid.tei.xml": TEI}), tmp_path / "out").texts == [
        "# Clay\n\n## Abstract\n\nIt swells. It cracks.\n\n### Water\n\nBy 10^{3} in 2019 [4].\n\nw = 2 m\n\n"
        "Figure 1. Cracks.\n\nTable 1: Mass.\n\n| | Day | Day |\n| Wet | 5 | 4 |\n\nIn grams.\n\n1 Or less.\n\n"
        "## Proof\n\nPlain."
    ]
    assert causes(xml(TEI)[0]) == ["citation right after a number", "formula as loose signs"]


def test_tei_past_the_limit_is_refused_before_its_end(monkeypatch):
    monkeypatch.setattr(jats, "MAX_RECORD_CHARS", 2**17)
    stream = io.BytesIO(TEI.replace("<body>", "<body>" + "<p>a</p>" * 2**17).encode())
    with pytest.raises(InputError, match="exceeds the limit of 131,072 bytes"):
        list(jats.read_xml(stream, Path("a.tei.xml"), print))
    assert stream.tell() < 2**18
