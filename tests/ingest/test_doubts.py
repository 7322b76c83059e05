"""The ingest report names the papers that came out worst, and `nexa inspect` shows the place."""

from helpers import printed_by
from papers import LATEX, Made, write


def test_the_worst_paper_is_named_with_its_cause_and_place(tmp_path, capsys):
    odd = "\\section{Methods}\nWe warmed it. \\section{Results}\nThe gap is 3\\blorp{4} wide, or 5\\blorp{6}."
    files = {"clean.tex": "All is well here.", "mild.tex": "A \\zap{7} remains.", "odd.tex": odd}
    write(tmp_path / "papers", {f"{name[0]}/{name}": LATEX % ("", body) for name, body in files.items()})
    made = Made(tmp_path / "papers", tmp_path / "corpus")
    worst = capsys.readouterr().out.partition("These have the most.")[2].splitlines()[1:4]
    assert "odd.tex: 2 in" in worst[0] and "\\blorp (2)" in worst[0] and "mild.tex: 1 in" in worst[1]
    assert "clean.tex" not in worst[2] and "doubts" not in made.account["clean.tex"]
    shown = printed_by(capsys, "inspect", made.path, "--samples", 0)
    assert 'first under "Results"' in shown and "The gap is 3\\blorp{4} wide" in shown
