"""Requests for general text, on which a run learns to leave its parent alone.

A router that has seen few subjects takes every other one for the papers'. So they are many, and far apart.
"""

from nexa_ds.inference.general_text import EVERYDAY
from nexa_ds.material.writers import Prompt

FEWEST_PARAGRAPHS, SHORT_REQUESTS = 256, 320
_TOKENS, _TEMPERATURE = 96, 1.0
_EVERYDAY_TOKENS, _SHORT_TOKENS = 44, 14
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
_REQUESTS = """What is the meaning of {}?|What is another word for {}?|What rhymes with {}?|How do you spell {}?|\
What is the German for {}?|What is the first letter of {}?|What do people say about {}?|Why do children like {}?|\
Where can I find {}?|What goes well with {}?|Which is better, {} or money?|How much does {} matter?|\
List three words that go with {}.|Name two kinds of {}.|Give an example of {}.|Describe {} in one line.|\
Write a riddle about {}.|Who knows most about {}?|When is the best time for {}?|What is the trouble with {}?|\
Make up a title for a song about {}.|What comes to mind when you hear {}?|Is {} a noun or a verb?"""
_THINGS = """water, light, music, rain, bread, fire, work, sleep, air, green, travel, fish, summer, speed, glass, sport,
milk, noise, wood, love, salt, paper, power, birds, time, dance, ice, colour, iron, news, grass, luck, sugar, silence,
wind, age, growth, soup, stone, flight, darkness"""


def paragraph_prompt(number: int) -> Prompt:
    """The lists' lengths have no common factor, so every pair comes before any comes again."""
    turn, is_science = divmod(number, 2)
    lists = (text.split(",") for text in ((_OF_A_FIELD, _FIELDS) if is_science else (_OF_A_PLACE, _PLACES)))
    subject = " in ".join(names[turn % len(names)].strip() for names in lists)
    request = f"Write a paragraph from the middle of an encyclopedia's article on {subject}. Give names and details."
    return Prompt((request,), _TOKENS, number, _TEMPERATURE)


def chat_prompts() -> dict[str, Prompt]:
    """By request. The short ones have common words, which papers use too: one such word must not call up a fact."""
    forms, things = _REQUESTS.split("|"), [thing.strip() for thing in _THINGS.split(",")]
    short = (forms[turn % len(forms)].format(things[turn % len(things)]) for turn in range(SHORT_REQUESTS))
    lengths = dict.fromkeys(EVERYDAY, _EVERYDAY_TOKENS) | dict.fromkeys(short, _SHORT_TOKENS)
    return {request: Prompt((request,), tokens, 0) for request, tokens in lengths.items()}
