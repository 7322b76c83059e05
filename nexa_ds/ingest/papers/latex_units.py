"""Numbers and quantities of siunitx and the units package, as they are printed: 47 µm, 1.5×10^{3} m s^{-1}."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from nexa_ds.ingest.papers.latex_macros import Expander
from nexa_ds.ingest.papers.latex_tokens import Tokens, tokenized
from nexa_ds.ingest.papers.text import roman

Convert = Callable[[list[str]], str]


def _by_command(pairs: str) -> dict[str, str]:
    return dict(("\\" + pair).split("=") for pair in pairs.split())


_PREFIXES = _by_command(
    "yocto=y zepto=z atto=a femto=f pico=p nano=n micro=µ milli=m centi=c deci=d deca=da deka=da hecto=h kilo=k mega=M "
    "giga=G tera=T peta=P exa=E zetta=Z yotta=Y kibi=Ki mebi=Mi gibi=Gi tebi=Ti"
)
_UNITS = _by_command(
    "ampere=A candela=cd kelvin=K kilogram=kg gram=g metre=m meter=m mole=mol second=s becquerel=Bq degreeCelsius=°C "
    "celsius=°C coulomb=C farad=F gray=Gy hertz=Hz henry=H joule=J katal=kat lumen=lm lux=lx newton=N ohm=Ω pascal=Pa "
    "radian=rad siemens=S sievert=Sv steradian=sr tesla=T volt=V watt=W weber=Wb astronomicalunit=au bel=B dalton=Da "
    "day=d decibel=dB degree=° electronvolt=eV hectare=ha hour=h litre=L liter=L arcminute=′ arcsecond=″ minute=min "
    "neper=Np tonne=t percent=% angstrom=Å bar=bar barn=b knot=kn mmHg=mmHg atomicmassunit=u bit=bit byte=B molar=M"
)
_ABBREVIATION = re.compile(r"\\([fpnumcdhkMGT]?)(g|m|s|mol|A|l|L|Hz|N|Pa|ohm|V|W|J|eV|Wh|F|H|C|T|K|dB)")
_POWERS_BEFORE = {"\\square": "2", "\\cubic": "3"}
_POWERS_AFTER = {"\\squared": "2", "\\cubed": "3"}
# For each command: how many arguments hold numbers, and how many units.
QUANTITIES = {
    "\\" + name: counts
    for counts, names in {
        (1, 0): "num numlist numproduct complexnum tablenum numprint ang",
        (2, 0): "numrange",
        (0, 1): "si unit",
        (0, 2): "unitfrac",
        (1, 1): "SI qty SIlist qtylist qtyproduct complexqty",
        (2, 1): "SIrange qtyrange",
    }.items()
    for name in names.split()
}


@dataclass
class _Factor:
    tokens: list[str]
    power: str = ""
    is_divisor: bool = False
    is_literal: bool = False  # typed out, such as kg/m^3, and so perhaps more than one unit


def quantity(name: str, tokens: Expander, convert: Convert) -> str:
    """Read the arguments of one of `QUANTITIES`. Options that round or rescale are not applied."""
    number_count, unit_count = QUANTITIES[name]
    option = tokens.option() or []
    arguments = [tokens.argument() for _ in range(number_count)]
    currency = convert(tokens.option() or []) if name == "\\SI" else ""
    unit = "/".join(_unit(tokens.expanded(tokens.argument()), convert) for _ in range(unit_count))
    if option and "=" not in option:  # the units package has its value there, and numprint its unit
        if name == "\\numprint":
            unit = convert(option)
        elif name in ("\\unit", "\\unitfrac"):
            arguments = [option]
    numbers = [_number(one) for argument in arguments for one in convert(argument).split(";")]
    if name == "\\ang":
        return "".join(number + mark for number, mark in zip(numbers, "°′″", strict=False) if number)
    gap = "" if unit in ("°", "′", "″") else " "
    *others, last = [f"{currency}{number}{gap}{unit}".strip() for number in numbers] or [unit]
    return f"{', '.join(others)} {'to' if number_count == 2 else 'and'} {last}" if others else last


def _number(written: str) -> str:
    text = written.strip().replace("+-", "±")
    text = re.sub(r"(?<=[\d.)]) ?[eEdD] ?\+?(-?\d+)", r"×10^{\1}", text)
    text = re.sub(r"^([-+]?)[eEdD]\+?(-?\d+)", r"\g<1>10^{\2}", text)
    return re.sub(r"(?<=[\d}]) ?x ?(?=[-\d.])", " × ", text)


def _unit(written: list[str], convert: Convert) -> str:
    tokens = Tokens(written)
    factors: list[_Factor] = []
    coming = _Factor([])  # gathers the prefix and power that stand before a unit
    while token := tokens.pop():
        if token == "\\per":
            coming.is_divisor = True
        elif token in _POWERS_BEFORE or token == "\\raiseto":
            coming.power = _POWERS_BEFORE.get(token) or convert(tokens.argument())
        elif factors and (token in _POWERS_AFTER or token == "\\tothe"):
            factors[-1].power = _POWERS_AFTER.get(token) or convert(tokens.argument())
        elif factors and token == "\\of":
            factors[-1].tokens += ["_", "{", *tokens.argument(), "}"]
        elif token in _PREFIXES:
            coming.tokens.append(_PREFIXES[token])
        elif symbol := _unit_symbol(token):
            coming.tokens.append(symbol)
            factors.append(coming)
            coming = _Factor([])
        elif factors and factors[-1].is_literal and coming == _Factor([]):
            factors[-1].tokens.append(token)
        elif not token.isspace():
            factors.append(_Factor([*coming.tokens, token], coming.power, coming.is_divisor, is_literal=True))
            coming = _Factor([])
    text = convert([token for factor in (*factors, coming) for token in _printed(factor)])
    return re.sub(r" ?/ ?", "/", re.sub(r" (?=[_^])|(?<=°) (?=[CF]\b)", "", text))


def _unit_symbol(token: str) -> str:
    if short := _ABBREVIATION.fullmatch(token):
        return short[1].replace("u", "µ") + short[2].replace("ohm", "Ω")
    return _UNITS.get(token, "")


def _printed(factor: _Factor) -> list[str]:
    lead, power = " ", factor.power
    if factor.is_divisor and (factor.is_literal or not factor.tokens):
        lead = "/"
    elif factor.is_divisor:
        power = power[1:] if power.startswith("-") else f"-{power or 1}"
    return [lead, *factor.tokens, *tokenized(f"^{{{power}}}" if power else "")]


def fraction(above: str, below: str) -> str:
    return "/".join(one if re.fullmatch(r"[\w.]+|\$\\?\w+\$", one) else f"({one})" for one in (above, below))


def ion(element: str, stage: str) -> str:
    """A spectrum such as Fe II, whose stage may be given as 2 or ii."""
    if re.fullmatch("[0-3]?[0-9]", stage):
        stage = roman(int(stage))
    return f"{element} {stage.upper() if re.fullmatch('[ivx]+', stage) else stage}"
