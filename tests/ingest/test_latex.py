"""No number, sign or negation of a LaTeX document changes, and what the reader does not know stays in sight."""

import pytest

from nexa_ds.ingest.papers.latex import read_latex
from nexa_ds.ingest.papers.latex_files import LatexProject


def document(body, preamble=""):
    return f"\\documentclass{{article}}{preamble}\n\\begin{{document}}\n{body}\n\\end{{document}}"


def sure_text(body, preamble=""):
    record = read_latex(document(body, preamble))
    assert not record.doubts
    return record.value


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (r"\qtyrange{30}{40}{\milli\second}", "30 ms to 40 ms"),
        (r"\SIrange[range-units=single]{-2}{7}{\degreeCelsius}", "-2 °C to 7 °C"),
        (r"\numrange{3}{8} or \numlist{1;2;4}", "3 to 8 or 1, 2 and 4"),
        (r"\SI{6.1e-3}{\kilo\gram\per\cubic\metre}", "6.1×10^{-3} kg m^{-3}"),
        (r"\qty{9.8 +- 0.1}{\m\per\s\squared}, \num{e5}", "9.8 ± 0.1 m s^{-2}, 10^{5}"),
        (r"\SI{5}{\mg\per 100 mL} in \si{kg.m^{-1}}", "5 mg/100 mL in kg.m^{-1}"),
        (r"$T = \SI{4}{\kelvin}$ at \ang{12;30;}", r"$T = \mathrm{4\ K}$ at 12°30′"),
        (r"\unit[12]{kg} at \unitfrac[3]{m}{s}", "12 kg at 3 m/s"),
        (r"2\nicefrac{1}{4} and \sfrac{a+1}{3}", "2 1/4 and (a+1)/3"),
        (r"\textminus 8\celsius, 2 \micro s, 5\textpm 2, \textbeta-sheet", "−8°C, 2 µs, 5±2, β-sheet"),
        (r"0\farcs25, 3\fdg 5, 12\fh4, \ion{O}{3}, \ion{Ca}{ii}", "0.25″, 3.5°, 12.4^{h}, O III, Ca II"),
        (r"\ce{SO4^2-} in \ce{A -> B}", r"$\ce{SO4^2-}$ in $\ce{A -> B}$"),
        (r"1\hspace{1em}2\hfill3\vskip 1cm 25 mice", "1 2 3 25 mice"),
        (r"\noindent{\bf 1}\textit{2} \begin{center}[sic]\end{center}", "12 [sic]"),
        (r"5 \underline{+} 2, p \uline{<} 1, \underline{a + b}", "5 ± 2, p ≤ 1, a + b"),
        (
            r"\begin{enumerate}\item a\begin{itemize}\item b\end{itemize}\item\label{s}c\end{enumerate}Step \ref{s}",
            "- a\n\n- b\n\n- c\n\nStep 2",
        ),
    ],
)
def test_values(body, expected):
    assert sure_text(body) == expected


@pytest.mark.parametrize(
    ("preamble", "body"),
    [
        ("", r"It is \deleted[id=X]{never }\replaced{3}{9} \added{m}."),
        ("", r"It is \sout{not }3\todo[inline]{or 4} m."),
        (r"\usepackage{xcolor,soul}", r"It is \st{not }\hl{3} m."),
        (r"\usepackage{trackchanges}", r"It is \remove[Z]{not }\change[Z]{9}{3} \add{m}\note{Sure?}."),
        (r"\documentclass{aastex63}", r"It is \replaced{9}{3} \edit1{m}."),
        (
            r"\providecommand{\DIFdel}[1]{{\tiny #1}}\providecommand{\DIFaddend}{}",
            r"It is \DIFdelbegin \DIFdel{not} $9$\DIFdelend \DIFaddbegin \DIFadd{3 m}\DIFaddend .",
        ),
    ],
)
def test_tracked_changes_are_accepted(preamble, body):
    assert sure_text(body, preamble) == "It is 3 m."


def test_a_box_that_is_raised_after_a_digit_does_not_join_it():
    record = read_latex(document(r"10\raisebox{1ex}{3} and \raisebox{1ex}{4}"))
    assert (record.value, len(record.doubts)) == (r"10\raisebox{1ex}{3} and 4", 1)


def test_a_change_within_a_formula_is_accepted():
    assert sure_text(r"$x = \deleted{-}\replaced{2}{5}$") == "$x = 2$"


@pytest.mark.parametrize(
    "definition",
    [
        r"\newacronym{a7}{SNP}{variant}",
        r"\acrodef{a7}[SNP]{variant}",
        r"\DeclareAcronym{a7}{short = SNP, long = {variant}}",
        r"\begin{acronym}\acro{a7}[SNP]{variant}\end{acronym}",
    ],
)
def test_acronyms_wherever_they_are_defined(definition):
    assert sure_text(r"\gls{a7}, \acp{a7}, \Acl{a7}, \acrfull{a7}" + definition) == "SNP, SNPs, Variant, variant (SNP)"


def test_a_glossary_entry():
    entry = r"\newglossaryentry{m}{name={mouse}, description={small, grey}, plural=mice}"
    assert sure_text(r"\Glspl{m} are \glsdesc{m}.", entry) == "Mice are small, grey."


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (r"from \fromto{10}{20} K", r"unknown command \fromto"),
        (r"is \retracted[me]{not} safe", r"unknown command \retracted"),
        (r"at 1\point5 m", r"unknown command \point"),
        (r"\begin{wrong}{2} It is 4. \end{wrong}", "unknown environment wrong"),
        (r"so \gap = 5 cm", r"unknown command \gap"),
        (r"is \revised{not} safe", r"unknown command \revised"),
        (r"by \gls{lost}", "a term that the document does not define"),
        (r"is \st{not} safe", r"unknown command \st"),
    ],
)
def test_the_unknown_is_kept_and_counted(body, cause):
    record = read_latex(document(f"{body} {body}", r"\setupsomething{1}"))
    assert record.value == f"{body} {body}"
    assert [doubt.cause for doubt in record.doubts] == [cause] * 2
    assert all(doubt.written in record.value for doubt in record.doubts)


def test_a_section_is_a_reference_list_only_by_what_it_holds():
    kept = r"\section{References}Both rods were cut in 2019.\section{Reference}\subsection{Cell}It is dry."
    assert sure_text(kept) == "## References\n\nBoth rods were cut in 2019.\n\n## Reference\n\n### Cell\n\nIt is dry."
    for entries in (r"\bibliography{a}", "[1] A. Roe, Rods, 1999.\n\nDoe, J. (2004). Cells."):
        assert sure_text(rf"End.\section*{{References}}{entries}\section{{Proof}}So.") == "End.\n\n## Proof\n\nSo."


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        (
            r"""\begin{tabular}{l*{2}{c}}\toprule & \multicolumn{2}{c}{Dose}\\ \cmidrule(lr){2-3}
            \multirow{2}{*}{Rat} & & 2\\[2pt] & 3 & \\ [1, 2] & \makecell{4\\5} & 6\\ \bottomrule\end{tabular}""",
            ["| | Dose | Dose |", "| Rat | | 2 |", "| Rat | 3 | |", "| [1, 2] | 4 5 | 6 |"],
        ),
        (
            r"\begin{tabularx}{\textwidth}{Xp{2cm}} & 1\\ \multirow{-2}*{Up} & 2\\ \multirow{3}{*}{A} & 3\\ B & 4"
            r"\end{tabularx}",
            ["| Up | 1 |", "| Up | 2 |", "| A | 3 |", "| B | 4 |"],
        ),
        (
            r"\begin{longtable}{ll}\caption{Ages}\\ N & Y\\ \endfirsthead N & again\\ \endhead more & \\ \endfoot"
            r"\endlastfoot a & \begin{tabular}{c}1\\2\end{tabular}\end{longtable}",
            ["Table 1: Ages", "", "| N | Y |", "| a | 1 2 |"],
        ),
        (
            r"\begin{deluxetable*}{lcc}\tablehead{\colhead{} & \colhead{V} & \colhead{B}}\startdata "
            r"X & \nodata & \phn7\tablenotemark{a}\enddata\end{deluxetable*}",
            ["| | V | B |", "| X | … | 7^{a} |"],
        ),
        (r"\begin{tabular}{ll}\toprule[1pt] 5 mm & a\\ \midrule 6 cm\end{tabular}", ["| 5 mm | a |", "| 6 cm | |"]),
        (r"\begin{tabular}{lr@{$\pm$}l} g & 9 & 1\end{tabular}", ["| g | 9±1 | 9±1 |"]),
    ],
)
def test_each_value_stays_under_its_heading(body, rows):
    assert sure_text(body).split("\n") == rows


def test_the_documents_own_definitions():
    preamble = r"""\def\kms{\ifmmode v\else km/s\fi}\let\plain\textbf\renewcommand{\textbf}[1]{\plain{#1}!}
    \DeclareSIUnit\parsec{pc}\newcommand{\st}{so}\usepackage{soul}"""
    assert sure_text(r"\kms, $\kms$, \textbf{a}, \SI{2}{\kilo\parsec} \st", preamble) == "km/s, $v$, a!, 2 kpc so"


def test_simple_macros_of_a_package_beside_the_document(tmp_path):
    (tmp_path / "lab.sty").write_text(
        r"\RequirePackage{lab}\newcommand{\dose}[1]{#1 mg}\def\emph#1{}Stray \iftrue\def\rate{1}\else\def\rate{2}\fi"
    )
    (tmp_path / "a.tex").write_text(document(r"\emph{Give} \dose{5} at \rate", r"\usepackage{amsmath, lab}"))
    record = read_latex(LatexProject(tmp_path / "a.tex", tmp_path).source())
    assert record.value == r"Give 5 mg at \rate"
    assert [doubt.cause for doubt in record.doubts] == [r"unknown command \rate"]
