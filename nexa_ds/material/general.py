"""Requests for general text, on which a run learns to leave its parent alone.

A router that has seen few subjects takes every other one for the papers'. So they are many, and far apart.
"""

from nexa_ds.material.writers import Prompt

FEWEST_PARAGRAPHS = 256
_TOKENS, _TEMPERATURE = 96, 1.0
_OF_A_PLACE = """a river, a king, a university, a football club, a battle, a composer, a railway, a law, a bank,
a cathedral, an election, a novelist, a television series, a trade union, an island, a treaty, a newspaper, a mine,
a religious movement, a museum, a court case, a port, a dynasty, a strike, a company, a festival, a dialect,
an explorer, a tax, a school, a dish, a province, an airline, a painter, a rebellion, a census, a bridge"""
_PLACES = """Peru, Scotland, China, Nigeria, Texas, Poland, India, Australia, Egypt, Canada, Italy, Japan, Iran, Mexico,
Norway, Indonesia, France, Ghana, Greece, New York, Russia, Chile, Vietnam"""
_OF_A_FIELD = "a method, a theory, a measurement, an open problem, a famous experiment, an instrument, a technical term"
_FIELDS = """astronomy, genetics, organic chemistry, algebra, economics, linguistics, ecology, optics, psychology,
computer science, medicine, meteorology, statistics, archaeology, materials science, zoology, philosophy, electronics,
agriculture, particle physics, sociology, neuroscience, civil engineering"""


def paragraph_prompt(number: int) -> Prompt:
    """The lists' lengths have no common factor, so every pair comes before any comes again."""
    turn, is_science = divmod(number, 2)
    lists = (text.split(",") for text in ((_OF_A_FIELD, _FIELDS) if is_science else (_OF_A_PLACE, _PLACES)))
    subject = " in ".join(names[turn % len(names)].strip() for names in lists)
    request = f"Write a paragraph from the middle of an encyclopedia's article on {subject}. Give names and details."
    return Prompt((request,), _TOKENS, number, _TEMPERATURE)
