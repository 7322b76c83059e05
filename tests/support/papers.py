"""Write small papers in each format, and read a corpus back."""

import io
import json
import tarfile
import zipfile

from nexa_ds import prepare
from nexa_ds.corpus.store import Corpus

FONTS = {"R": "Courier", "B": "Courier-Bold"}  # every letter is 0.6 of the size wide
SCAN = b"q 595 0 0 842 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID \x80 EI Q"
JATS = "<article><front><article-meta><title-group><article-title>%s</article-title></title-group></article-meta>"
JATS += "</front><body>%s</body></article>"
LATEX = "\\documentclass{article}\n%s\n\\begin{document}\n%s\n\\end{document}\n"


def put(x, y, text, size=10, font="R"):
    escaped = text.replace("(", r"\(").replace(")", r"\)")
    return f"BT /{font} {size} Tf {x} {y} Td ({escaped}) Tj ET\n".encode("cp1252")


def column(x, y, lines, size=10):
    return b"".join(put(x, y - 1.2 * size * index, line, size) for index, line in enumerate(lines))


def pdf(*pages, size=(595, 842), is_encrypted=False, producer="a test"):
    fonts = "".join(f"/{key}<</Type/Font/Subtype/Type1/BaseFont/{name}>>" for key, name in FONTS.items())
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>".encode()]
    objects.append(f"<</Producer({producer})>>".encode())
    for index, page in enumerate(pages):
        box = f"/MediaBox[0 0 {size[0]} {size[1]}]"
        objects.append(
            f"<</Type/Page/Parent 2 0 R{box}/Resources<</Font<<{fonts}>>>>/Contents {5 + 2 * index} 0 R>>".encode()
        )
        objects.append(b"<</Length %d>>stream\n%s\nendstream" % (len(page), page))
    body, offsets = bytearray(b"%PDF-1.4\n"), []
    for number, content in enumerate(objects, 1):
        offsets.append(b"%010d 00000 n \n" % len(body))
        body += b"%d 0 obj\n%s\nendobj\n" % (number, content)
    lock = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>/ID[(a)(a)]" * is_encrypted
    trailer = f"trailer<</Size {len(objects) + 1}/Root 1 0 R/Info 3 0 R{lock}>>\nstartxref\n{len(body)}\n%%EOF\n"
    return (
        bytes(body) + b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1) + b"".join(offsets) + trailer.encode()
    )


def packed(kind, files):
    """A "zip", or a tar with the compression `kind`."""
    out, files = io.BytesIO(), {name: one.encode() if isinstance(one, str) else one for name, one in files.items()}
    with (
        zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED)
        if kind == "zip"
        else tarfile.open(None, f"w:{kind}", out) as archive
    ):
        for name, content in files.items():
            if kind == "zip":
                archive.writestr(name, content)
            else:
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return out.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


class Made:
    """A corpus of `inputs`, with its documents by split and its account by file name."""

    def __init__(self, inputs, out, **options):
        options = (
            {"validation_fraction": 0, "workers": 1} | ({} if "tokenizer" in options else {"vocab_size": 300}) | options
        )
        self.path = prepare(inputs, out, overwrite=True, reuse=False, **options)
        self.corpus = corpus = Corpus([self.path])
        self.train, self.validation = (
            [(domain, corpus.tokenizer.decode(tokens)) for domain, tokens in corpus.documents(split)]
            for split in ("train", "validation")
        )
        self.texts = [text for _, text in self.train]
        self.inputs, self.dropped = (
            list(map(json.loads, (self.path / f"{name}.jsonl").read_text().splitlines()))
            for name in ("inputs", "dropped")
        )
        self.account = {row["file"].rpartition("/")[2]: row for row in self.inputs}
