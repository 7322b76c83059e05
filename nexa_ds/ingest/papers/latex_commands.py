"""What the commands of LaTeX and its common packages come to in plain text, where a substitution tells it.

A row has a signature as `Macro` describes it, the replacement, and the names. "<name>" is an environment.
"""

import re
from functools import cache

from pylatexenc import latex2text, latexencode

from nexa_ds.ingest.papers.latex_macros import Macro
from nexa_ds.ingest.papers.latex_tokens import tokenized

_Rows = list[tuple[str, str, str]]

# What leaves a gap on the page leaves a space, so that its neighbours stay apart.
_NOT_PROSE: _Rows = [
    ("*m", "", """documentclass documentstyle usepackage RequirePackage author address affiliation affil institute email
     thanks date bibliography bibliographystyle addbibresource index pagestyle thispagestyle nocite rowcolor cellcolor
     color pagecolor arrayrulecolor cline hhline noalign vphantom hypersetup captionsetup lstset tikzset graphicspath
     titlerunning authorrunning orcidID orcid orcidlink pacs preprint markright pagenumbering linespread newcounter
     newlength stepcounter refstepcounter theoremstyle usetikzlibrary hyphenation shorttitle shortauthors
     correspondingauthor marginpar ead icmlauthor fancyhead fancyfoot lhead chead rhead lfoot cfoot rfoot sisetup
     altaffiliation altaffilmark submitjournal pubyear setcitestyle
     enlargethispage selectlanguage fontfamily fontseries fontshape setstretch tablewidth tablecolumns tabletypesize
     figurenum epsscale glsadd glsreset glsunset acused acreset acsetup todo missingfigure urlstyle
     firstpage fntext cortext"""),
    ("*m", " ", "includegraphics includepdf epsfig epsfbox psfig plotone vspace hspace phantom hphantom"),
    ("*m*m", "", """setlength addtolength setcounter addtocounter markboth fontsize numberwithin counterwithin
     newcolumntype addtocontents altaffiltext icmlaffiliation colorlet settowidth DeclareAcronym newglossaryentry
     acrodef newacro setminted counterwithout SetKwFunction"""),
    ("*m*m", " ", "rule plottwo"),
    ("*m*m*m", "", "addcontentsline definecolor specialrule rowcolors newacronym newabbreviation"),
    ("*(m", "", "cmidrule"),
]  # fmt: skip
_LAYOUT: _Rows = [
    ("", "", r"""bf it em rm sf tt sc sl bfseries mdseries itshape scshape slshape upshape rmfamily sffamily ttfamily
     normalfont tiny scriptsize footnotesize small normalsize large Large LARGE huge Huge boldmath unboldmath selectfont
     centering raggedright raggedleft arraybackslash noindent indent protect relax leavevmode nobreak allowbreak sloppy
     fussy makeatletter makeatother begingroup endgroup bgroup egroup global long unskip ignorespaces frenchspacing
     strut null today hline tableline phn phd phs decimals colnumbers rotate startlongtable displaystyle textstyle
     flushbottom raggedbottom phantomsection glsresetall acresetall makeglossaries qedhere
     botrule colrule DontPrintSemicolon restartappendixnumbering - / @ !"""),
    ("", " ", """hfill hfil vfill hss dotfill hrule hrulefill smallskip medskip bigskip newpage clearpage
     cleardoublepage maketitle tableofcontents listoffigures listoftables listoftodos listofchanges appendix appendices
     frontmatter mainmatter backmatter onecolumn twocolumn onecolumngrid twocolumngrid FloatBarrier linenumbers
     nolinenumbers singlespacing onehalfspacing doublespacing balance IEEEpeerreviewmaketitle space enspace enskip
     thinspace nobreakspace quad qquad break eject newblock qed printindex printglossaries ,"""),
    ("m", "", "received published journal"),
    ("*", " ", "printbibliography printglossary printacronyms footnotemark"),
    ("o", " ", "toprule midrule bottomrule addlinespace hdashline linebreak pagebreak nolinebreak nopagebreak"),
    ("l", " ", """vskip hskip kern parindent parskip baselineskip itemsep tabcolsep arraycolsep fboxsep epsfxsize
     epsfysize looseness leftskip rightskip hangindent unitlength movetabledown movetableright"""),
    ("m", "{#1}", """textbf textit textrm textsf texttt textsc textsl textup textmd textnormal emph text mbox hbox vbox
     fbox uuline uwave ul hl centerline mathrm mathbf mathit bm MakeUppercase uppercase colhead
     object objectname nolinkurl lowercase MakeLowercase"""),
    ("*m", "{#1}", "makebox framebox makecell thead shortstack hyperref dataset"),
    ("*m*m", "{#2}", """textcolor colorbox href hyperlink hypertarget scalebox rotatebox raisebox parbox adjustbox
     foreignlanguage"""),
    ("*m*m*m", "{#3}", "resizebox fcolorbox"),
    ("mm", "#1", "texorpdfstring"),
    ("mm", "#1#2", "IEEEPARstart"),
    ("*mm", "#1#2", "lettrine"),
    ("om", r"\par #1 #2\par", "subfloat subfigure"),
    ("m", r"\par #1\par", "subtitle subcaption tablecomments tablerefs tablefoot"),
    ("", r"\par", "acknowledgments acknowledgements"),
    ("", r"\par Keywords: ", "keywords <keywords> <keyword> <IEEEkeywords>"),
    ("", "", """<center> <flushleft> <flushright> <small> <footnotesize> <scriptsize> <landscape> <sloppypar>
     <frontmatter> <widetext> <subequations> <linenomath> <singlespace> <doublespace> <appendix> <appendices>
     <titlepage> <longrotatetable> <rotatetable> <samepage> <document> <centering> <refsection>"""),
    ("", r"\par", "<quote> <quotation> <verse> <acknowledgments> <acknowledgements> <acknowledgement> <acks> <ack>"),
    ("*", r"\par", "<itemize> <enumerate> <description> <compactitem> <compactenum> <tablenotes> <threeparttable>"),
    ("*m", " ", "<minipage> <subfigure> <subtable> <multicols> <adjustbox> <spacing> <otherlanguage>"),
    ("mm", " ", "<list> <CJK> <adjustwidth>"),
]  # fmt: skip
_WORDS: _Rows = [
    ("", "LaTeX", "LaTeX"), ("", "TeX", "TeX"), ("", "BibTeX", "BibTeX"), ("", ", ", "and sep"), ("", ".", "onedot"),
    ("", "°C", "celsius textcelsius"), ("", "µm", "micron"), ("", "…", "nodata"),
    ("*m", "“#1”", "enquote textquote"), ("m", "doi:#1", "doi"), ("m", "$#1$", "ensuremath dcolhead"),
    ("m", "^{#1}", "textsuperscript tablenotemark tablefootmark tnote"), ("m", "_{#1}", "textsubscript"),
    ("mm", r"\par ^{#1} #2\par", "tablenotetext tablefoottext"),
    ("m", r"\multicolumn{2}{c}{#1}", "twocolhead"), ("m", r"#1\\", "cutinhead sidehead"),
    ("m", r"$\ce{#1}$", "ce cee"), ("m", r"$\pu{#1}$", "pu"), ("*m", r"$\ch{#1}$", "ch"),
    # Astronomers set the unit over the decimal point.
    ("d", ".#1″", "farcs"), ("d", ".#1′", "farcm"), ("d", ".#1°", "fdg"), ("d", ".#1^{h}", "fh"),
    ("d", ".#1^{m}", "fm"), ("d", ".#1^{s}", "fs"), ("d", ".#1^{d}", "fd"), ("d", ".#1^{p}", "fp"),
]  # fmt: skip
_PSEUDOCODE: _Rows = [
    ("", r"\newline ", "STATE State Statex BlankLine"), ("*", r"\par", "<algorithmic>"),
    ("", r"\newline Require: ", "REQUIRE Require"), ("", r"\newline Ensure: ", "ENSURE Ensure"),
    ("", r"\newline return ", "RETURN Return"), ("", r"\newline else ", "ELSE Else"), ("m", " (#1)", "COMMENT Comment"),
    ("m", r"\newline if #1 then ", "IF If"), ("m", r"\newline else if #1 then ", "ELSIF ElsIf"),
    ("m", r"\newline for #1 do ", "FOR For"), ("m", r"\newline while #1 do ", "WHILE While"),
    ("", r"\newline end ", "ENDIF ENDFOR ENDWHILE EndIf EndFor EndWhile"),
]  # fmt: skip
# Tracked changes are read as accepted, in formulas too.
_STRUCK: _Rows = [("*m", "", "deleted sout xout DIFdel DIFdelFL")]
_LATEXDIFF: _Rows = [
    ("*m", "#1", "DIFadd DIFaddFL"),
    ("", "", "DIFaddbegin DIFaddend DIFdelbegin DIFdelend DIFaddbeginFL DIFaddendFL DIFdelbeginFL DIFdelendFL"),
]
_ACCEPTED: _Rows = [("*m", "#1", "added highlight"), ("*mm", "#1", "replaced")]
# These names mean something else without their package or class.
_BY_PACKAGE: dict[str, _Rows] = {
    "soul|soulutf8": [("m", "", "st textst")],
    "changes": [("*m", "", "comment")],
    "trackchanges": [("*m", "#1", "add"), ("*m", "", "remove note"), ("*mm", "#2", "change"), ("*mm", "#1", "annote")],
    r"aastex\w*": [("mm", "#2", "replaced edit"), ("m", "", "explain tablenum revised accepted")],
    "showyourwork": [("m", "", "script")],
}
_SYMBOLS = {
    "textminus": "−", "micro": "µ", "ohm": "Ω", "degree": "°", "degr": "°", "arcdeg": "°", "perthousand": "‰",
    "arcsec": "″", "arcmin": "′", "sun": "☉", "earth": "⊕", "la": "≲", "ga": "≳", "diameter": "⌀", "sq": "□",
    "textless": "<", "textgreater": ">", "textbar": "|", "textunderscore": "_", "textasciicircum": "^", "slash": "/",
    "textquotedbl": '"', "i": "ı", "S": "§", "P": "¶", "euro": "€", "pounds": "£", "checkmark": "✓", "%": "%",
    "onehalf": "½", "onethird": "⅓", "twothirds": "⅔", "onequarter": "¼", "threequarters": "¾", "copyright": "©",
    "ddag": "‡",
}  # fmt: skip


def _macros(rows: _Rows) -> dict[str, Macro]:
    macros = {}
    for signature, replacement, names in rows:
        body = tokenized(replacement)
        for name in names.split():
            if name.startswith("<"):  # a group, so that a line break within it ends no row of a table
                macros[f"\\begin{{{name[1:-1]}}}"] = Macro(signature, ["{", *body])
                macros[f"\\end{{{name[1:-1]}}}"] = Macro("", ["\\par" if "\\par" in body else " ", "}"])
            else:
                macros["\\" + name] = Macro(signature, body)
    return macros


IN_TEXT = _macros(_NOT_PROSE + _LAYOUT + _WORDS + _PSEUDOCODE)
FIXED = frozenset(_macros(_NOT_PROSE + _STRUCK + _LATEXDIFF))  # however a document defines them


def loads(source: str, package: str) -> bool:
    """Whether a document loads a package or class whose name matches the pattern."""
    loader = r"\\(?:usepackage|RequirePackage|documentclass)\s*(?:\[[^\]]{0,999}\])?\s*\{([^{}]*)\}"
    return any(re.fullmatch(package, name.strip()) for names in re.findall(loader, source) for name in names.split(","))


def everywhere(source: str) -> dict[str, Macro]:
    """The substitutions that hold in a document's formulas as in its text."""
    loaded = [row for package, rows in _BY_PACKAGE.items() if loads(source, package) for row in rows]
    return _macros(_STRUCK + _LATEXDIFF + _ACCEPTED + loaded)


@cache
def symbol(command: str) -> str:
    """The character that a command such as \\ss or \\textalpha stands for, or ""."""
    name = command[1:]
    if known := _SYMBOLS.get(name) or _from_pylatexenc(name):
        return known
    letter = _from_pylatexenc(re.sub("^(text|up)", "", name))
    return letter if re.fullmatch("[Α-ϵ]", letter) else ""


def _from_pylatexenc(name: str) -> str:
    replacement = getattr(_context().get_macro_spec(name), "simplify_repl", "")
    is_plain = isinstance(replacement, str) and len(replacement) < 4 and "%s" not in replacement
    return replacement if is_plain and replacement else _BY_COMMAND.get("\\" + name, "")


_context = cache(latex2text.get_default_latex_context_db)
_BY_COMMAND = {name: chr(code) for code, name in latexencode.get_builtin_uni2latex_dict().items()}
