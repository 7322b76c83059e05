"""Read RIS files your own way, with a keyword as each abstract's domain. Usage: own_reader.py FOLDER CORPUS"""

import sys

from nexa_ds import prepare


def read_ris(path):
    """Yield a record for each reference: its title and abstract, with its first keyword as the domain."""
    fields = {}
    for line in path.read_text("utf-8-sig").splitlines():
        tag, _, value = line.partition("  -")
        if tag != "ER":
            fields.setdefault(tag, value.strip())
            continue
        yield {"text": f"{fields.get('TI', '')}\n\n{fields.get('AB', '')}", "domain": fields.get("KW", "general")}
        fields = {}
    if "TY" in fields:
        raise ValueError("the last reference has no ER line")


if __name__ == "__main__":
    prepare(sys.argv[1], sys.argv[2], vocab_size=1000, readers={".ris": read_ris})
