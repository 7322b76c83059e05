"""Word documents, written here as the XML that Word stores."""

import gzip

import docx
import pytest
from papers import Made, packed, write

from nexa_ds import InputError
from nexa_ds.ingest.papers.word import read_word

TRANSITIONAL = "http://schemas.openxmlformats.org/%s/2006/%s"
STRICT = "http://purl.oclc.org/ooxml/%s/%s"
STYLES = (
    '<w:style w:styleId="Titre1"><w:name w:val="heading 1"/><w:pPr><w:outlineLvl w:val="0"/></w:pPr></w:style>'
    '<w:style w:styleId="Own"><w:name w:val="Own"/><w:basedOn w:val="Titre1"/></w:style>'
    '<w:style w:styleId="Up"><w:basedOn w:val="Up"/><w:rPr><w:vertAlign w:val="superscript"/></w:rPr></w:style>'
    '<w:style w:styleId="Secret"><w:rPr><w:vanish/></w:rPr></w:style>'
)
UP, DOWN = '<w:vertAlign w:val="superscript"/>', '<w:vertAlign w:val="subscript"/>'
SYMBOL = '<w:rFonts w:ascii="Symbol"/>'


def document(body, space=TRANSITIONAL, prolog="", **parts):
    spaces = f'xmlns:w="{space % ("wordprocessingml", "main")}" xmlns:m="{space % ("officeDocument", "math")}"'
    parts = {"styles": STYLES} | parts
    link = '<Relationship Type="http://a.invalid/%s" Target="%s.xml"/>'
    links = "".join(link % (name, name) for name in (*parts, "image"))  # the image is missing
    files = {f"word/{name}.xml": f"<w:{name} {spaces}>{xml}</w:{name}>" for name, xml in parts.items()}
    files["_rels/.rels"] = f"<Relationships>{link % ('officeDocument', 'word/main')}</Relationships>"
    files["word/_rels/main.xml.rels"] = f"<Relationships>{links}</Relationships>"
    files["word/main.xml"] = f"{prolog}<w:document {spaces}><w:body>{body}</w:body></w:document>"
    return packed("zip", files)


def run(text, settings=""):
    inner = text if text.startswith("<") else f'<w:t xml:space="preserve">{text}</w:t>'
    return f"<w:r><w:rPr>{settings}</w:rPr>{inner}</w:r>"


def par(*pieces, settings=""):
    inner = "".join(one if one.startswith("<") else run(one) for one in pieces)
    return f"<w:p><w:pPr>{settings}</w:pPr>{inner}</w:p>"


def styled(style, text):
    return par(text, settings=f'<w:pStyle w:val="{style}"/>')


def step(name):
    return run(f'<w:fldChar w:fldCharType="{name}"/>')


def field(instruction, nested=""):
    return step("begin") + run(f"<w:instrText>{instruction}</w:instrText>") + nested + step("separate")


def math(tag, settings="", **parts):
    inner = "".join(f"<m:{name}>{sign(text)}</m:{name}>" for name, text in parts.items())
    return f"<m:{tag}><m:{tag}Pr>{settings}</m:{tag}Pr>{inner}</m:{tag}>"


def sign(text):
    return text if text.startswith("<") else f"<m:r><m:t>{text}</m:t></m:r>"


def cell(text, settings=""):
    return f"<w:tc><w:tcPr>{settings}</w:tcPr>{par(text)}</w:tc>"


def table(*rows):
    return "<w:tbl><w:tblPr/><w:tblGrid/>" + "".join(f"<w:tr>{row}</w:tr>" for row in rows) + "</w:tbl>"


@pytest.fixture
def read(tmp_path):
    def read(*blocks, **options):
        (file := tmp_path / "a.docx").write_bytes(document("".join(blocks), **options))
        return read_word(file, file)

    return read


def test_a_document_from_another_writer(tmp_path):
    made = docx.Document()
    made.add_heading("Salt", 0)
    made.add_heading("Methods", 1)
    paragraph = made.add_paragraph("We took 10")
    paragraph.add_run("3").font.superscript = True
    made.add_comment(paragraph.add_run(" cells."), "Not enough")
    for text, style in (("Rinse", "List Number"), ("Dry", "List Number"), ("Gloves", "List Bullet")):
        made.add_paragraph(text, style)
    grid = made.add_table(2, 2)
    grid.cell(0, 0).merge(grid.cell(1, 0)).text = "Na"
    grid.cell(1, 1).text = "4"
    made.save(file := tmp_path / "a.docx")
    text = "# Salt\n\n## Methods\n\nWe took 10^{3} cells.\n\n1. Rinse\n\n2. Dry\n\n- Gloves\n\n| Na | |\n| Na | 4 |"
    assert read_word(file, file) == (1, text, [])


@pytest.mark.parametrize("space", [TRANSITIONAL, STRICT])
@pytest.mark.parametrize(
    ("pieces", "text"),
    [
        (["10", run("−", UP), run("3", UP + "<w:b/>"), " M H", run("2 ", DOWN), "gas"], "10^{−3} M H_{2} gas"),
        (["10", run("4", '<w:rStyle w:val="Up"/>'), " or 10", run("5", '<w:position w:val="6"/>')], "10^{4} or 10^{5}"),
        (["6 ", run("m", SYMBOL), "m, ", run("\uf02d\uf0b3\uf0b4\uf0e5", SYMBOL)], "6 μm, −≥×∑"),
        (["5", run('<w:sym w:font="Symbol" w:char="F0B1"/>'), "2"], "5±2"),
        (["5 ", run("+", '<w:u w:val="single"/>'), " 2 ", run("+", '<w:u w:val="none"/>')], "5 ± 2 +"),
        ([run("<w:noBreakHyphen/>"), "4", run("<w:tab/>"), "2 ab", run("<w:softHyphen/>"), "le"], "-4 2 able"),
        (["is ", f"<w:del>{run('not ')}</w:del><w:ins>{run('quite ')}</w:ins>", "safe"], "is quite safe"),
        ([f"<w:moveFrom>{run('a')}</w:moveFrom>", "b", f"<w:moveTo>{run('a')}</w:moveTo>"], "ba"),
        (["10", run("3", f"<w:rPrChange><w:rPr>{UP}</w:rPr></w:rPrChange>")], "103"),
        (["is ", run("not ", "<w:strike/>"), "safe"], "is ~~not~~ safe"),
        (
            ["a", run("x", "<w:vanish/>"), run("y", '<w:rStyle w:val="Secret"/>'), run("b", '<w:vanish w:val="0"/>')],
            "ab",
        ),
        (["So ", field("ADDIN ZOTERO_ITEM {}"), "(Li 2020)", step("end")], "So (Li 2020)"),
        ([field("ADDIN EN.CITE", field("ADDIN EN.CITE.DATA") + run("x") + step("end")), "[3]", step("end")], "[3]"),
        (["Table ", f'<w:fldSimple w:instr="SEQ Table">{run("2")}</w:fldSimple>'], "Table 2"),
        ([f"<w:sdt><w:sdtPr/><w:sdtContent><w:hyperlink>{run('7 mg')}</w:hyperlink></w:sdtContent></w:sdt>"], "7 mg"),
        (
            ["a", f"<w:sdt><w:sdtPr><w:showingPlcHdr/></w:sdtPr><w:sdtContent>{run('Click')}</w:sdtContent></w:sdt>"],
            "a",
        ),
    ],
)
def test_a_line_keeps_its_meaning(read, pieces, text, space):
    assert read(par(*pieces), space=space) == (1, text, [])


@pytest.mark.parametrize(
    ("xml", "latex"),
    [
        (sign("2") + math("f", '<m:type m:val="lin"/>', num="1", den="3"), r"2\frac{1}{3}"),
        (math("d", e=math("f", '<m:type m:val="noBar"/>', num="n", den="k")), r"({n \atop k})"),
        (math("sSup", e="10", sup="−3") + sign("%"), r"10^{-3}\%"),
        (math("sSup", e="a+b", sup="2"), "{a+b}^{2}"),
        (math("sPre", sub="6", sup="14", e="C"), "{}_{6}^{14}C"),
        (math("rad", deg="3", e="8") + math("rad", deg="", e="2"), r"\sqrt[3]{8}\sqrt{2}"),
        (math("nary", sub="0", sup="1", e="2x"), r"\int_{0}^{1} 2x"),
        (math("nary", '<m:chr m:val="∑"/>', sub="i", sup="", e="i"), r"\sum_{i} i"),
        (
            f'<m:d><m:dPr><m:begChr m:val="{{"/><m:endChr m:val=""/></m:dPr>{f"<m:e>{sign(str(1))}</m:e>" * 2}</m:d>',
            r"\{1|1",
        ),
        (math("acc", e="x") + math("bar", '<m:pos m:val="top"/>', e="y"), r"\hat{x}\overline{y}"),
        (math("func", fName='<m:r><m:rPr><m:sty m:val="p"/></m:rPr><m:t>ln</m:t></m:r>', e="2"), r"\ln 2"),
        (
            "<m:m>" + f"<m:mr><m:e/><m:e>{sign('1')}</m:e></m:mr>" * 2 + "</m:m>",
            r"\begin{matrix} & 1 \\ & 1\end{matrix}",
        ),
        (
            f"<w:del>{sign('−')}</w:del><m:r><w:del><m:t>3</m:t></w:del></m:r><m:r><w:ins><m:t>4</m:t></w:ins></m:r>",
            "4",
        ),
        (math("rad", "<m:ctrlPr><w:del/></m:ctrlPr>", e="9"), "9"),
    ],
)
def test_an_equation_becomes_latex(read, xml, latex):
    inline = f"<m:oMath>{xml}</m:oMath>"
    assert read(par("So ", inline), par(f"<m:oMathPara>{inline}</m:oMathPara>")) == (
        1,
        f"So ${latex}$\n\n$${latex}$$",
        [],
    )


@pytest.mark.parametrize(
    ("xml", "cause", "kept"),
    [
        (run('<w:object><w:OLEObject ProgID="Equation.DSMT4"/></w:object>'), "MathType equation", ""),
        (run('<w:object><w:OLEObject ProgID="ChemDraw"/></w:object>'), "embedded object", ""),
        (run('<w:drawing><inline><extent cy="150000"/></inline></w:drawing>'), "picture within a line", ""),
        (run('<w:pict><shape style="height:14.5pt"/></w:pict>'), "picture within a line", ""),
        (run('<w:sym w:font="Wingdings" w:char="F0E0"/>'), "unknown sign in the font Wingdings", ""),
        (step("begin") + run(r"<w:instrText>EQ \f(1,2)</w:instrText>") + step("end"), "EQ field", ""),
        (f"<w:novel>{run('to')}</w:novel>", "unknown element <novel>", "to"),
    ],
)
def test_what_is_unknown_is_marked_and_counted(read, xml, cause, kept):
    text = f"10\ufffd{kept}20"
    assert read(par("10", xml, "20")) == (1, text, [(cause, text)])


def test_footnotes_and_text_boxes_follow_their_paragraph_once(read):
    box = f"<w:txbxContent>{par('Boxed.')}</w:txbxContent>"
    choices = (
        f"<Choice><w:drawing><anchor>{box}</anchor></w:drawing></Choice><Fallback><w:pict>{box}</w:pict></Fallback>"
    )
    note = run('<w:footnoteReference w:id="7"/>', UP)
    notes = f'<w:footnote w:id="7">{par(run("<w:footnoteRef/>"), " Dry.")}</w:footnote>'
    body = par("It is 5", note, run(f"<AlternateContent>{choices}</AlternateContent>"), " g.") + par("Next.")
    assert read(body, footnotes=notes) == (1, "It is 5[^1] g.\n\n[^1]: Dry.\n\nBoxed.\n\nNext.", [])


def test_a_deleted_paragraph_mark_joins_its_neighbours(read):
    assert read(par("It is ", settings="<w:rPr><w:del/></w:rPr>"), par("safe.")).value == "It is safe."


def test_lists_are_numbered_as_word_shows_them(read):
    level = '<w:lvl w:ilvl="%d"><w:start w:val="%d"/><w:numFmt w:val="%s"/><w:lvlText w:val="%s"/></w:lvl>'
    levels = level % (0, 3, "upperRoman", "%1.") + level % (1, 1, "lowerLetter", "%1.%2)")
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride>'
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
    for key, own in ((1, ""), (2, restart)):
        numbering += f'<w:num w:numId="{key}"><w:abstractNumId w:val="0"/>{own}</w:num>'
    item = '<w:numPr><w:numId w:val="%d"/><w:ilvl w:val="%d"/></w:numPr>'
    items = [par("x", settings=item % place) for place in ((1, 0), (1, 1), (1, 1), (1, 0), (1, 1), (2, 0), (2, 0))]
    assert read(*items, numbering=numbering).value.split()[::2] == "III. III.a) III.b) IV. IV.a) I. II.".split()


def test_each_value_stays_under_its_heading(read):
    rows = table(
        cell("Drug", '<w:vMerge w:val="restart"/>') + cell("Dose", '<w:gridSpan w:val="2"/>'),
        cell("", "<w:vMerge/>") + cell("low") + f"<w:sdt><w:sdtContent>{cell('high')}</w:sdtContent></w:sdt>",
        "<w:trPr><w:del/></w:trPr>" + cell("Old") + cell("8") + cell("9"),
        '<w:trPr><w:gridBefore w:val="1"/></w:trPr>' + cell("") + cell("2"),
        cell("B") + cell("3", '<w:hMerge w:val="restart"/>') + cell("", "<w:hMerge/>"),
    )
    assert read(rows) == (1, "| Drug | Dose | Dose |\n| Drug | low | high |\n| | | 2 |\n| B | 3 | 3 |", [])


@pytest.mark.parametrize(
    "references",
    [
        par(field("ADDIN ZOTERO_BIBL {} CSL_BIBLIOGRAPHY"), "One.") + par("Two.") + par(step("end")),
        par(field(" ADDIN EN.REFLIST "), "One.") + par("Two.", step("end")),
        styled("Bibliography", "One.") + styled("EndNoteBibliography", "Two."),
        styled("Own", "References") + par("Li, W. (2020). Salt.") + par("van Dam AB, Roe C. Brine. 1999;3:4."),
        par("7. Literature cited") + par("[1] W. Li, Salt, 2020.") + par("[2] Roe C. Brine. In press."),
    ],
)
def test_the_reference_list_is_left_out_and_what_follows_is_kept(read, references):
    after = ["Figure 1. Yield, as in Li, 2020.", "Li, W. gave the salt in 2020."]
    assert read(par("Text."), references, *map(par, after)).value == "\n\n".join(["Text.", *after])


def test_a_heading_is_known_by_its_styles_name_or_ancestry(read):
    prose = "Smith, J. built it in 2019."
    text = read(styled("Titre1", "Data"), styled("Own", "Reference"), par(prose)).value
    assert text == f"## Data\n\n## Reference\n\n{prose}"


def test_a_field_that_would_swallow_the_rest_is_refused(read):
    with pytest.raises(InputError, match="never closed.*Save it again"):
        read(par("Text.", step("begin")), par("More."))


def test_an_entity_cannot_cut_the_text(read):
    with pytest.raises(InputError, match="DTD"):
        read(par("1&to;2"), prolog='<!DOCTYPE d [<!ENTITY to "-">]>')


def test_a_cut_file_is_refused(tmp_path):
    (file := tmp_path / "a.docx").write_bytes(document(par("Text."))[:-40])
    with pytest.raises(InputError, match="a.docx cannot be read as a Word document"):
        read_word(file, file)


def test_a_folder_with_locks_and_old_and_encrypted_files(tmp_path):
    old = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600)
    files = {"a.DOCX": document(par("Salt dissolves.")), "b.docx.gz": gzip.compress(document(par("Sand does not.")))}
    files |= {"~$a.docx": b"\x03Ann", "old.doc": old, "secret.docx": old}
    made = Made([write(tmp_path / "lab", files)], tmp_path / "corpus")
    assert sorted(made.train) == [("lab", "Salt dissolves."), ("lab", "Sand does not.")]
    for name, reason in (("~$a.docx", "lock"), ("old.doc", "save it as .docx"), ("secret.docx", "without a password")):
        assert reason in str(made.account[name])
