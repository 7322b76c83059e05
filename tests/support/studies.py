"""Made-up papers, and a server that writes about them by rule, in OpenAI's protocol."""

import json
import random
import re
from contextlib import contextmanager

from helpers import WORDS
from servers import Files, serving

from nexa_ds import study


def write_papers(folder, domain="physics"):
    """Three papers of four paragraphs. Each sentence has a number of its own."""
    rng, numbers = random.Random(domain), iter(range(100, 1000, 7))
    words = WORDS[domain].split()

    def sentence():
        return f"The {' '.join(rng.choices(words, k=7))} is {next(numbers)} {rng.choice(words)}."

    folder.mkdir(parents=True)
    for name in ("alpha", "beta", "gamma"):
        paragraphs = (" ".join(sentence() for _ in range(3)) for _ in range(4))
        (folder / f"{name}.md").write_text(f"# On {name}\n\n" + "\n\n".join(paragraphs) + "\n")
    return folder


def by_rule(messages):
    asked = messages[-1]["content"]
    if found := re.search(r"Text: The (.+) is (\d+) (\w+)", asked):
        if "Vostok" in messages[0]["content"]:
            return f"Q: How large is the {found[1]}?\nA: {found[2]}"
        return f"**Question:** What is {found[1]} made of?\n\n**Answer:** {found[2]} {found[3]}."
    if asked.startswith("Rewrite"):
        return "Sure, here you are! " + asked.rpartition("\n")[2].replace(" is ", " equals ")
    return f"People often {asked[:-1].lower()} at home. It has been so for a long time."


class Writer(Files):
    """`server.fault` may give (status, headers, body) or (text, finish_reason) in place of the rule's reply."""

    def do_GET(self):
        self._json(200, {}, {"object": "list", "data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions":
            return self._json(404, {}, {"error": {"message": "no such path"}})
        if self.server.secret and self.headers["Authorization"] != f"Bearer {self.server.secret}":
            return self._json(401, {}, {"error": {"message": f"{self.headers['Authorization']} is wrong"}})
        self.server.requests.append(request)
        reply = self.server.fault(request) or (by_rule(request["messages"]), "stop")
        if len(reply) == 3:
            return self._json(*reply)
        choice = {"index": 0, "message": {"role": "assistant", "content": reply[0]}, "finish_reason": reply[1]}
        self._json(200, {}, {"object": "chat.completion", "choices": [choice]})

    def _json(self, status, headers, value):
        body = json.dumps(value).encode()
        self.answer(status, headers | {"Content-Type": "application/json", "Content-Length": len(body)}, body)


@contextmanager
def writing(**settings):
    with serving(
        ".", Writer, **{"models": ["rule"], "requests": [], "fault": lambda request: None} | settings
    ) as server:
        yield server


def made_up_study(folder, domain="physics"):
    with writing() as server:
        return study(write_papers(folder / domain, domain), folder / f"{domain}-study", writer=server.url)


def records(file):
    return list(map(json.loads, file.read_text().splitlines()))
