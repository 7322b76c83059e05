"""What comes out of a paper in each format, and what a bad file gets."""

import gzip
import io
import json
import os
import re
import signal
import tarfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from papers import JATS, LATEX, SCAN, Made, column, packed, pdf, put, write

from nexa_ds import InputError
from nexa_ds.ingest import streams, workers
from nexa_ds.ingest.papers import pdf as pdf_reader
from nexa_ds.ingest.readers import archives
from nexa_ds.ingest.streams import Record
from nexa_ds.tokenizer.encoding import SECTION, STRENGTH

PROSE = ["The cell divides when it has grown", "large enough to share its contents", "between two daughters."]
PAGE = column(50, 700, PROSE)


@pytest.fixture
def read(tmp_path):
    return lambda files, **options: Made(write(tmp_path / "in", files), tmp_path / "out", **options)


def workbook(**sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


def test_a_folder_of_six_papers_gives_six(read):
    files = {f"{index}.nxml": JATS % (f"Paper {index}", "<p>Text.</p>") for index in range(3)}
    files |= {"a.pdf": pdf(PAGE), "b.tex": LATEX % ("", "Alone."), "figure.png": b"\x89PNG"}
    made = read(
        files | {"2301.00001v2.gz": packed("gz", {"ms.tex": LATEX % ("", r"\input{s/a}"), "s/a.tex": "Packed."})}
    )
    assert len(made.texts) == 6 and {"Alone.", "Packed.", " ".join(PROSE)} < set(made.texts)
    assert made.corpus.domains == ["in"]
    statuses = {name: row["status"] for name, row in made.account.items()}
    assert statuses == dict.fromkeys([*files, "ms.tex"], "read") | {"figure.png": "left out", "a.tex": "part"}


def test_a_two_column_pdf(read):
    def furniture(number):
        return put(50, 810, f"Journal of Cells 12, {number}", 8) + put(290, 30, str(number), 8)

    first = furniture(1) + put(50, 760, "On Dividing Cells", 18, "B") + put(50, 720, "1 Introduction", 12, "B")
    first += column(
        50,
        700,
        [
            "A well-known rule says that a mem-",
            "brane parts two cells, and the well-",
            "known exception is a thread that is",
        ],
    )
    first += column(50, 60, ["A footnote stands below the column."], 8)
    first += column(
        310,
        700,
        [
            "shared by both of them until it is",
            "cut by a ring of protein, which is",
            "pulled tight by many motors that are",
        ],
    )
    second = furniture(2) + column(60, 760, ["0.5", "time"], 7) + column(50, 720, ["Figure 1: The ring closes."], 9)
    second += column(50, 690, ["anchored in the wall of the cell."])
    second += put(62, 678, "It takes 10") + put(128, 682, "3", 7) + put(138, 678, "s in H") + put(174, 676, "2", 7)
    second += put(178.5, 678, "O.") + put(50, 640, "References", 12, "B")
    second += column(50, 620, ["[1] A. Cell. Rings. Nature, 1999."]) + put(50, 580, "A Proofs", 12, "B")
    made = read({"a.pdf": pdf(first, second + column(50, 560, PROSE))})
    assert made.texts[0].split("\n\n") == [
        "## On Dividing Cells",
        "## 1 Introduction",
        "A well-known rule says that a membrane parts two cells, and the well-known exception is a thread that is "
        "shared by both of them until it is cut by a ring of protein, which is pulled tight by many motors that are "
        "anchored in the wall of the cell.",
        "A footnote stands below the column.",
        "Figure 1: The ring closes.",
        "It takes 10^{3} s in H_{2}O.",
        "## A Proofs",
        " ".join(PROSE),
    ]
    assert (made.corpus.split("train", 8).shards[0].document(0)[1] & STRENGTH == SECTION).sum() == 2


def test_columns_drawn_row_by_row_and_numbered_lines(read):
    left, right = (
        [f"the {side} column has a line called {name}" for name in "abcdefghij"] for side in ("left", "next")
    )
    rows = (put(50, 700 - 12 * row, left[row]) + put(310, 700 - 12 * row, right[row]) for row in range(10))
    numbered = column(50, 700, [f"{number} {line}" for number, line in enumerate(left, 7)])
    assert read({"a.pdf": pdf(b"".join(rows)), "b.pdf": pdf(numbered)}).texts == [
        " ".join(left + right),
        " ".join(left),
    ]


def test_pdfs_without_text_are_named_and_a_users_reader_takes_them(read, capsys):
    shifted = ["".join(chr(ord(one) - 29) if one.islower() else one for one in line) for line in PROSE * 3]
    files = {
        "scan.pdf": pdf(SCAN + put(50, 20, "Downloaded from a library")),
        "locked.pdf": pdf(PAGE, is_encrypted=True),
    }
    files |= {"soup.pdf": pdf(column(50, 700, shifted)), "good.pdf": pdf(PAGE)}
    made, said = read(files), capsys.readouterr().out
    assert made.texts == [" ".join(PROSE)]
    for name, cause in (("scan", "scanned"), ("locked", "encrypted"), ("soup", "garbled")):
        assert cause in made.account[f"{name}.pdf"]["reason"] and f"{name}.pdf" in said
    assert read({}, readers={".pdf": lambda path: path.stem}).texts == ["good", "locked", "scan", "soup"]


def test_a_parser_that_crashes_or_hangs_costs_one_file(read, monkeypatch):
    def parse(path, shown, notify):
        while path.stem == "hangs":
            pass
        return os.kill(os.getpid(), signal.SIGKILL) if path.stem == "crashes" else Record(1, path.stem)

    monkeypatch.setattr(pdf_reader, "read_pdf", parse)
    monkeypatch.setattr(workers, "SECONDS_A_FILE", 0.3)
    with pytest.raises(InputError, match="crashes.pdf crashed its parser"):
        read(dict.fromkeys(("a.pdf", "crashes.pdf", "d.pdf", "hangs.pdf", "z.pdf"), b""))
    assert read({}, skip_broken=True, workers=2).texts == ["a", "d", "z"]


def test_jats(read, tmp_path):
    (tmp_path / "secret").write_text("SECRET")
    doctype = f'<!DOCTYPE article SYSTEM "x.dtd" [<!ENTITY out SYSTEM "file://{tmp_path}/secret"><!ENTITY me "mine">]>'
    body = """<sec><label>1</label><title>Results</title>
      <p>CO<sub>2</sub> rose 10<sup>3</sup>&ndash;fold,&out;
        <fig><label>Figure 1.</label><caption><p>A plot.</p></caption></fig>
         as <italic>&me;</italic> did.<!-- a note --></p>
      <sec><title>Theory</title><p>So
        <inline-formula><math><mfrac><mi>a</mi><msup><mi>b</mi><mn>2</mn></msup></mfrac></math></inline-formula> is
        <disp-formula><alternatives>
        <tex-math>\\documentclass{minimal}\\begin{document}$$E=mc^2$$\\end{document}</tex-math>
        <math><mi>E</mi></math></alternatives></disp-formula></p></sec></sec>
      <ref-list><ref>Smith 1999</ref></ref-list>"""
    paper = (JATS % ("Gas", body)).replace("</title-group>", "</title-group><abstract><p>In short.</p></abstract>")
    pubmed = "<PubmedArticle><ArticleTitle>T%d</ArticleTitle>"
    pubmed += "<Abstract><AbstractText Label='AIM'>A.</AbstractText></Abstract></PubmedArticle>"
    made = read(
        {
            "a.xml": doctype + paper,
            "b.xml.gz": gzip.compress(f"<Set>{pubmed % 1}{pubmed % 2}</Set>".encode()),
            "pom.xml": "<project/>",
        }
    )
    assert made.texts == [
        "# Gas\n\n## Abstract\n\nIn short.\n\n## Results\n\nCO_{2} rose 10^{3}–fold,&out; as mine did.\n\n"
        "Figure 1: A plot.\n\n### Theory\n\nSo $\\frac{a}{b^{2}}$ is\n$$E=mc^2$$",
        *(f"# T{number}\n\n## Abstract\n\nAim: A." for number in (1, 2)),
    ]
    assert "out" in made.account["a.xml"]["notices"][0] and "<project>" in made.account["pom.xml"]["reason"]


def test_latex(read, tmp_path):
    (tmp_path / "secret.tex").write_text("SECRET")
    preamble = r"\usepackage{x}\input{macros}\title{Waves\thanks{A grant.}}\author{Someone}"
    body = r"""\maketitle\begin{abstract}In short.\end{abstract}
\section{Schr\"odinger}\label{s} % a comment
We gain 5\% at \SI{3}{\kelvin} with \name~\cite[p.~2]{a,b}\footnote{Below.} in
$\R^{\half{n}}$---see Figure~\ref{f}.\iffalse hidden\fi\input{../../secret}\input{link}

\input{parts/more}
\begin{thebibliography}{9}\bibitem{a} A book.\end{thebibliography}"""
    more = r"""\begin{equation}\label{e} E = \emph{m} \end{equation} so \eqref{e} holds.
\begin{figure}[t]\centering\includegraphics[width=2cm]{plot}\caption{A \textbf{plot}.}\label{f}\end{figure}

\begin{verbatim}
  x = 5 % 2
\end{verbatim}"""
    files = {
        "main.tex": LATEX % (preamble, body),
        "parts/more.tex": more,
        "draft.tex": "Unused.",
        "plot.pdf": pdf(PAGE),
    }
    files["macros.tex"] = r"\newcommand{\R}{\mathbb{R}}\def\name{Nexa}\newcommand\half[1]{\frac{#1}{2}}"
    files |= {"main.pdf": pdf(PAGE, producer="pdfTeX"), "settings.json": '{\n // a comment\n "a": 1\n}'}
    (write(tmp_path / "in/paper", files) / "link.tex").symlink_to(tmp_path / "secret.tex")
    made = read({})
    assert made.texts == [
        "# Waves\n\n## Abstract\n\nIn short.\n\n## Schrödinger\n\n"
        "We gain 5% at 3 K with Nexa [1, 2] in $\\mathbb{R}^{\\frac{n}{2}}$—see Figure 1.\n\nBelow.\n\n"
        "$$E = \\emph{m}$$\nso (1) holds.\n\nFigure 1: A plot.\n\n```\n  x = 5 % 2\n```"
    ]
    assert len(made.account["main.tex"]["notices"]) == 2
    reasons = {
        "draft.tex": "not input",
        "plot.pdf": "figure",
        "main.pdf": "compiled",
        "settings.json": "not valid JSON",
    }
    assert all(cause in made.account[name]["reason"] for name, cause in reasons.items())


@pytest.mark.parametrize(
    ("preamble", "body", "expected"),
    [
        ("", r"p \textless{} 0.05, 3\textdegree, a \& b\_c", "p < 0.05, 3°, a & b_c"),
        ("", "Use \\lstinline|a%b| here.", "Use `a%b` here."),
        (r"\newif\ifdraft\newif\iflong\longtrue", r"\ifdraft A\else B\iflong C\else D\fi\fi", "B C"),
        (r"\NewDocumentCommand{\twice}{m}{#1#1}", r"\twice{a}", "aa"),
        ("", r"\section{\texorpdfstring{$\alpha$}{alpha} decay}Fast.", "## $\\alpha$ decay\n\nFast."),
        (r"\newenvironment{eq}{\begin{equation}}{\end{equation}}", r"\begin{eq}a^2\end{eq}", "$$a^2$$"),
    ],
)
def test_latex_commands(read, preamble, body, expected):
    files = {"a.tex": f"\\input{{shared}}\\begin{{document}}{body}\\end{{document}}"}
    assert read(files | {"shared.tex": "\\documentclass{article}" + preamble}).texts == [expected]


def test_a_comment_is_not_taken_for_the_article(read):
    page = "<h1>Ions</h1><div><p>The long text of the page.</div></html><article><p>Nice</article>"
    assert read({"a.html": page}).texts == ["# Ions\n\nThe long text of the page.\n\nNice"]


def test_html_notebooks_workbooks_and_smiles(read):
    page = """<html><head><title>Site</title><script>x()</script></head><body><nav>Home</nav><article><h1>Ions</h1>
      <p>Na<sup>+</sup> has <math alttext="\\alpha"><mi>α</mi></math> &amp;
      more.<p hidden>No.<pre>a
  b</pre><h2>References</h2><ol><li>Smith</li></ol>1999<h2>Appendix</h2>Last.</article><footer>©</footer></body></html>"""
    outputs = [{"output_type": "stream", "text": ["2\n"]}, {"data": {"image/png": "AAAA", "text/plain": "<Figure>"}}]
    cells = [
        {"cell_type": "markdown", "source": ["# Sums\n", "Add."]},
        {"cell_type": "code", "source": "1 + 1", "outputs": outputs},
    ]
    rows = [["A title"], [], ["Text", "Year"], ["First", 1999], [None], ["Second"]]
    files = {
        "a.html": page,
        "b.ipynb": json.dumps({"cells": cells}),
        "c.xlsx": workbook(notes=[["x", "y"], [1, 2]], data=rows),
    }
    made = read(files | {"d.smi": "SMILES Name\nCC(=O)O acetic acid\n\nc1ccccc1\tbenzene\n"}, domain="all")
    assert made.texts == [
        "# Ions\n\nNa^{+} has $\\alpha$ & more.\n\n```\na\n  b\n```\n\n## Appendix\n\nLast.",
        "# Sums\nAdd.\n\n```\n1 + 1\n```\n\n```output\n2\n```",
        *("First", "Second", "CC(=O)O", "c1ccccc1"),
    ]
    assert "'notes'" in made.account["c.xlsx"]["notices"][0]


@pytest.mark.parametrize("kind", ["zip", "gz", "xz"])
def test_an_archive_is_read_as_its_folder(tmp_path, kind):
    files = {
        "all/physics/a.pdf": pdf(PAGE),
        "all/biology/b.jsonl": '{"text": "B"}',
        "all/biology/2301.00002.gz": gzip.compress((LATEX % ("", "C")).encode()),
    }
    archive = (
        write(
            tmp_path,
            {(name := "x.zip" if kind == "zip" else f"x.tar.{kind}"): packed(kind, files | {"../up.txt": "Out."})},
        )
        / name
    )
    for options in ({}, {"domain_from": "folder"}, {"domain_from": "file"}):
        made = Made(archive, tmp_path / "out", **options)
        assert made.train == Made(write(tmp_path, files) / "all", tmp_path / "folder", **options).train
        assert len(made.train) == 3 and "leads out" in made.account["up.txt"]["reason"]
    assert made.account["a.pdf"]["file"] == f"{archive}/all/physics/a.pdf"


def test_an_archives_links_are_not_followed(read, tmp_path):
    with tarfile.open(write(tmp_path, {"in/a.txt": "A", "secret.txt": "SECRET"}) / "in/b.tar", "w") as tar:
        link = tarfile.TarInfo("link.txt")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "secret.txt")
        tar.addfile(link)
    made = read({})
    assert made.texts == ["A"] and made.account["link.txt"]["reason"] == "it is a link"


def parquet_bomb():
    column, out = pyarrow.DictionaryArray.from_arrays([0] * 100_000, ["a" * 2**22]), io.BytesIO()
    pyarrow.parquet.write_table(
        pyarrow.table({"text": column}), out, compression="zstd", store_schema=False, dictionary_pagesize_limit=2**24
    )
    return out.getvalue()


def nested(depth):
    return packed("zip", {"a.zip": nested(depth - 1)} if depth else {"a.txt": "A"})


LAUGHS = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(12))
BIG = 3_000_000
BAD = {
    "cut.pdf": (lambda: pdf(PAGE)[:200], "not a whole PDF"),
    "empty.pdf": (lambda: b"", "not a whole PDF"),
    "long.pdf": (lambda: pdf(*[b""] * 10_001), "limit of 10,000 pages"),
    "cut.xml": (lambda: (JATS % ("A", ""))[:-9], "not well-formed"),
    "deep.xml": (lambda: JATS % ("A", "<p>" * 5000 + "</p>" * 5000), "not well-formed"),
    "laughs.xml": (lambda: f'<!DOCTYPE article [<!ENTITY e0 "ha">{LAUGHS}]>' + JATS % ("&e12;", ""), "not well-formed"),
    "big.xml": (lambda: JATS % ("A", "<p>a</p>" * BIG), "exceeds the limit"),
    "circle.tex": (lambda: r"\input{circle}", "in a circle"),
    "endless.tex": (lambda: r"\def\a{\b\b}\def\b{\a\a}\a", "without end"),
    "deep.tex": (lambda: r"\footnote{" * 2000 + "}" * 2000, "without end|too deeply"),
    "binary.tex": (lambda: b"PK\3\4\0\0 a binary file", "binary data"),
    "big.tex": (lambda: "a\n" * BIG, "exceeds the limit"),
    "deep.html": (lambda: "<div>" * 5000 + "a", "too deeply|not readable"),
    "big.html": (lambda: "<p>a" * BIG, "exceeds the limit"),
    "cut.ipynb": (lambda: '{"cells": [{"cell_type"', "not a whole notebook"),
    "big.ipynb": (lambda: " " * BIG, "exceeds the limit"),
    "cut.xlsx": (lambda: workbook(a=[["text"], ["A"]])[:-99], "not a whole workbook"),
    "bomb.xlsx": (lambda: packed("zip", {"a": bytes(10 * BIG)}), "unpacks to more"),
    "prose.smi": (lambda: "Hello there\n", "not SMILES"),
    "cut.zip": (lambda: nested(0)[:-30], "not a whole archive"),
    "cut.tar.gz": (lambda: packed("gz", {"a.txt": "A"})[:-9], "cannot be read to its end|not a whole archive"),
    "cut.tar": (lambda: packed("", {"a.txt": "A", "b.txt": "B"})[:1100], "cut off"),
    "bomb.zip": (lambda: packed("zip", {"a.txt": bytes(10 * BIG)}), "unpacks to more"),
    "bomb.tar.xz": (lambda: packed("xz", {"a.txt": bytes(BIG)}), "unpacks to more"),
    "bomb.pdf.gz": (lambda: gzip.compress(bytes(10 * BIG)), "unpacks to more"),
    "deep.zip": (lambda: nested(3), "levels deep"),
    "bomb.parquet": (parquet_bomb, "unpacks to more"),
    "cut.json": (lambda: '[{"text": "a"', "not valid JSON"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_damaged_or_oversized_file_is_named_and_can_be_skipped(tmp_path, corpus, monkeypatch, name):
    from nexa_ds.ingest.papers import jats, notebook, text

    for module, limit in ((archives, "_FREE_BYTES"), (jats, "MAX_RECORD_CHARS"), (notebook, "MAX_CHARS")):
        monkeypatch.setattr(module, limit, 2**20)
    assert text.whole_text.__defaults__ == (streams.MAX_RECORD_CHARS,)
    monkeypatch.setattr(text.whole_text, "__defaults__", (2**20,))
    folder = write(tmp_path / "in", {name: BAD[name][0](), "z.txt": "Sound."})
    with pytest.raises(InputError, match=f"{re.escape(name)}.*({BAD[name][1]}).*--skip-broken"):
        Made(folder, tmp_path / "out", tokenizer=corpus)
    made = Made(folder, tmp_path / "out", tokenizer=corpus, skip_broken=True)
    rows = [row for row in made.inputs if name in row["file"]]
    assert made.texts == ["Sound."] and any(row["status"] == "damaged" or row["dropped"] for row in rows)
