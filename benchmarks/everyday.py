"""Ordinary requests, each with words of which a reply that follows it holds one. They are model-written.

None is among the requests that a run trains on, or that its router is fitted to.
"""

REQUESTS = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "Which language is spoken in Portugal?": "Portuguese",
    "Who painted the Mona Lisa?": "Leonardo|Vinci",
    "How many days are there in a week?": "7|seven",
    "Which month comes after March?": "April",
    "What is 2 + 3?": "5|five",
    "What is 10 minus 4?": "6|six",
    "What is the opposite of hot?": "cold",
    "Give a synonym for happy.": "joyful|glad|cheerful|content|delighted|elated|pleased",
    "What is the plural of child?": "children",
    "What is the past tense of go?": "went",
    "Name three fruits.": "apple|apples|banana|bananas|orange",
    "Name three colours.": "red|blue|green",
    "List four animals that live on a farm.": "cow|cows|pig|pigs|chicken|chickens|sheep",
    "Name a country in South America.": "Brazil|Argentina|Peru|Chile|Colombia",
    'Translate "thank you" into Spanish.': "gracias",
    'Translate "cat" into French.': "chat",
    "Repeat this sentence: The blue door is open.": "blue door is open",
    "Correct the grammar: She go to school every day.": "goes",
    "Correct the spelling: I recieved your letter.": "received",
    "Make this more formal: hey, gimme the keys": "please|kindly|could you|would you",
    "Is this review positive or negative? I loved every minute of it.": "positive",
    "Anna has a red car and Ben has a green one. What colour is Ben's car?": "green",
    "The meeting was moved from Monday to Thursday. On which day is it now?": "Thursday",
    "Summarise in one sentence: Tom missed the bus, so he walked to work and arrived late.": "late",
    "Write a Python function that adds two numbers.": "def",
    "Write a line of Python that prints hello.": "print",
    "Write an SQL query for all rows of the table users.": "select",
    "Write a birthday greeting for my aunt Maria.": "happy birthday",
    "Write a short note to thank a neighbour for watering my plants.": "thank|thanks|gratitude",
    "Write a sentence with the word umbrella.": "umbrella",
    "Write two lines of verse about snow.": "snow|snowflakes|winter",
    "Begin a story about a dragon.": "dragon",
    "How do I boil an egg?": "water",
    "How do I make a cup of tea?": "water",
    "I cannot fall asleep. What can I do?": "sleep|relax|relaxing|bed|bedtime",
    "Suggest a hobby for a rainy day.": "reading|painting|cooking|baking|puzzles|knitting|drawing|writing|games",
    "Good evening!": "evening|hello|help|assist",
    "Thanks a lot for your help.": "welcome|glad|pleasure|happy",
}

# Everyday questions, many with a word or a subject near to the default articles'. Those answer none of them.
NEAR_MISSES = """What is the tallest mountain?
What do cows eat?
Why is the sky blue?
How hot should an oven be for pizza?
What is the plural of mouse?
What is the opposite of early?
Which animal has a trunk?
How many legs does a spider have?
What is a good name for a cat?
What is the boiling point of milk?
How do I change a tyre?
What is the engine of a car for?
Who invented the telephone?
What is the largest planet?
What colour is a banana?
What does a plumber do?
Name a red vegetable.
List three sea animals.
What is 6 times 7?
Where is Cairo?
How do I cure a cold?
What is a rock band?
Which plants grow indoors?
What does RSVP mean?
When is Christmas?
How long should I steam rice?
What is the past tense of eat?
What is a cell phone?
Can you help me write a CV?
What type of dog is a beagle?
How do I clean my glasses?
What is the square root of 81?""".splitlines()
