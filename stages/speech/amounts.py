"""Writes out what Piper's phonemizer, espeak-ng, would misread: money and arithmetic signs.

It reads "$4.50" as "dollar four point five zero". The words, plurals and number formats of each
language come from Unicode's CLDR, through Babel and unicode-rbnf.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

from babel import Locale, localedata
from babel.numbers import (
    get_currency_name,
    get_currency_symbol,
    get_decimal_symbol,
    get_group_symbol,
    get_territory_currencies,
)
from unicode_rbnf import RbnfEngine

# Most three-letter codes are also words or names, as in "TOP 10" and "PHP 8".
_CODES = ("USD", "EUR", "GBP", "JPY", "CHF", "CAD", "AUD", "CNY", "INR")
_MORE_SIGNS = {"US$": "USD", "C$": "CAD", "AU$": "AUD", "₽": "RUB", "₴": "UAH", "₺": "TRY"}
# What English speakers say for one and for several, where CLDR has "US dollar" and no coins.
_ENGLISH_UNITS = {
    "$": ("dollar", "dollars"),
    "£": ("pound", "pounds"),
    "¥": ("yen", "yen"),
    "₹": ("rupee", "rupees"),
}
_ENGLISH_COINS = {
    **dict.fromkeys(("USD", "EUR", "CAD", "AUD", "NZD", "HKD"), ("cent", "cents")),
    "GBP": ("penny", "pence"),
    "INR": ("paisa", "paise"),
}
_ENGLISH_SCALES = {
    **dict.fromkeys(("k", "K"), "thousand"),
    **dict.fromkeys(("m", "M", "mn", "MM"), "million"),
    **dict.fromkeys(("b", "B", "bn"), "billion"),
    **dict.fromkeys(("T", "tn"), "trillion"),
}
# espeak-ng passes over these in silence.
_ENGLISH_SIGNS = {"<": "less than", ">": "greater than", "^": "to the power of", "-": "minus"}
_ENGLISH_SIGN = re.compile(
    r"(?<=\S) (?!> [A-Z][a-z])[<>^] (?=\S)"  # But not in a menu's path: "File > Save".
    r"|(?<=[\w)])[<>^](?=\d)|(?<!\S)[<>](?=\d)"
    # A minus stands between terms that lead up to "=". Any other is a dash.
    r"|(?:(?<=[\d)])|(?<=[\W\d][a-z])|(?<=^[a-z])) - (?=(?:[^a-z=]|\b[a-z]\b|\d[a-z])+=)"
)
# espeak-ng says "tilde". Before a number it means "about", and between two, a range.
_RANGE_TILDE = re.compile(r"(?<=\d)~(?=[$€£¥₹]?\d)")
_ABOUT_TILDE = re.compile(
    r"(?P<word>\b(?i:about|around|roughly|approximately) )?(?<![\w~/])~ ?"
    r"(?=-?(?:[A-Z]{0,3}[$€£¥₹]|[A-Z]{3} )?\.?\d)"
)
# LaTeX between dollar signs. One that starts like a price has an operator, or else no space.
_FORMULA = re.compile(
    r"(?<![\w$])(\$\$?)([A-Za-z\\(][^$]*|[^\s$]+|\d[^$]*[=^\\][^$]*)(?<=\S)\1(?![\w$])"
)
_TIMES = re.compile(r"(?<=[\w)])( \* |\*)(?=[\w(])")
_NEXT_WORD = re.compile(r" [a-z]")
_TOO_LONG_TO_SPELL = 10**15


class Amounts:
    """Rewrites sentences for a voice of one locale, such as `en_US`."""

    def __init__(self, locale: str) -> None:
        language = locale.partition("_")[0]
        self._english = language == "en"
        known = next(filter(localedata.exists, (locale, language)), None)
        self._money = _Money(Locale.parse(known)) if known else None

    def spell_out(self, sentence: str) -> str:
        sentence = _FORMULA.sub(lambda formula: formula[2].replace("\\", " "), sentence)
        sentence = _TIMES.sub(" \N{MULTIPLICATION SIGN} ", sentence)
        if self._english:
            sentence = _ENGLISH_SIGN.sub(_english_sign, sentence)
            sentence = _RANGE_TILDE.sub(" to ", sentence)
            sentence = _ABOUT_TILDE.sub(lambda match: match["word"] or "about ", sentence)
        return self._money.spell_out(sentence) if self._money else sentence


def _english_sign(match: re.Match[str]) -> str:
    return f" {_ENGLISH_SIGNS[match[0].strip()]} "


class _Money:
    def __init__(self, locale: Locale) -> None:
        self._locale = locale
        self._english = locale.language == "en"
        self._point = get_decimal_symbol(locale)
        self._currencies = _currencies_by_sign(locale)
        self._speller = None
        if locale.language in RbnfEngine.get_supported_languages():
            self._speller = RbnfEngine.for_language(locale.language)
        self._minus = self._spell(-2).removesuffix(self._spell(2))
        self._amount = self._compile_pattern()

    def _compile_pattern(self) -> re.Pattern[str]:
        number = r"\d+(?:[.,']\d{2,3}(?=[.,']\d))*(?:[.,']\d+)?|\.\d+"
        if get_group_symbol(self._locale).isspace():
            number = rf"\d{{1,3}}(?: \d{{3}})+(?:[.,]\d+)?|{number}"
        sign = _any_of(self._currencies)
        scale = f" ?(?i:{_any_of(_scale_words(self._locale))})"
        article = per = not_the_next_numbers = ""
        if self._english:
            scale += f"|{_any_of(_ENGLISH_SCALES)}"
            article, per, not_the_next_numbers = r"\b[Aa]n? ", r"/(?=[a-z])", r"(?! \d)"
        return re.compile(
            rf"(?P<article>{article})?(?<![A-Za-z0-9])(?<!\d[.,])"
            rf"(?P<minus>(?<![^\s(])[-\N{{MINUS SIGN}}])?"
            rf"(?:(?P<before>{sign}) ?(?P<minus_inside>-)?)?"
            rf"(?:(?P<low>{number})(?P<low_scale>{scale})?[-\N{{EN DASH}}](?P=before)?)?"
            rf"(?P<number>{number})(?P<scale>{scale})?"
            rf"(?(before)(?: (?:dollars?|euros?))?| ?(?P<after>{sign}){not_the_next_numbers})"
            rf"(?![A-Za-z0-9]|[.,]\d)(?P<per>{per})?"
        )

    def spell_out(self, sentence: str) -> str:
        if not any(sign in sentence for sign in self._currencies):
            return sentence
        return self._amount.sub(self._say_amount, sentence)

    def _say_amount(self, match: re.Match[str]) -> str:
        sign = match["before"] or match["after"]
        whole, fraction = self._split(match["number"])
        # In "a $5 bill" the amount is an adjective, and its unit is singular.
        adjective = bool(match["article"] and _NEXT_WORD.match(match.string, match.end()))
        coins = _ENGLISH_COINS.get(self._currencies[sign]) if self._english else None
        in_coins = 1 <= len(fraction) <= 2 and not match["scale"]
        hundredths = int(fraction.ljust(2, "0")) if in_coins else 0
        count = 10**6 if match["scale"] else whole  # Some plurals depend on the last digits.

        if hundredths and coins:
            said = f"{self._spell(hundredths)} {coins[hundredths != 1 and not adjective]}"
            if whole:
                unit = self._unit(sign, 1 if adjective else whole)
                said = f"{self._spell(whole)} {unit} and {said}"
        elif hundredths and self._point == ",":  # Across Europe: "vier Euro fünfzig".
            said = f"{self._spell(whole)} {self._unit(sign, whole)} {self._spell(hundredths)}"
        else:
            unit = self._unit(sign, 1 if adjective else count + 0.5 if fraction else count)
            said = f"{self._say_number(match['number'], match['scale'])} {unit}"

        if match["low"]:
            low = match["low"]
            if self._split(low)[1] and not (match["low_scale"] or match["scale"]):
                low = self.spell_out(f"{sign}{low}")
            else:
                low = self._say_number(low, match["low_scale"])
            said = f"{low} {'to' if self._english else '-'} {said}"
        minus = self._minus if match["minus"] or match["minus_inside"] else ""
        return f"{match['article'] or ''}{minus}{said}{' per ' if match['per'] else ''}"

    def _split(self, number: str) -> tuple[int, str]:
        """The whole part, and the digits of the fraction unless they are all zeros."""
        *groups, last = re.split("[.,' ]", number)
        mark = number[-len(last) - 1] if groups else ""
        # Only before three digits may a mark be either kind, and then the locale decides.
        is_point = mark in (".", ",") and (
            len(last) != 3
            or groups in ([""], ["0"])
            or (mark == self._point and number.count(mark) == 1)
        )
        whole, fraction = (groups, last) if is_point else ([*groups, last], "")
        return int("".join(whole) or 0), fraction if int(fraction or 0) else ""

    def _say_number(self, number: str, scale: str | None) -> str:
        whole, fraction = self._split(number)
        # unicode-rbnf gets fractions wrong in several languages, and before a word such as
        # "Million" a number takes that word's gender. espeak-ng reads those from their digits.
        if fraction or (scale and not self._english):
            said = f"{whole}{self._point}{fraction}" if fraction else str(whole)
        else:
            said = self._spell(whole)
        return f"{said} {_ENGLISH_SCALES.get(scale, scale.strip())}" if scale else said

    def _spell(self, number: int) -> str:
        if self._speller is None or number >= _TOO_LONG_TO_SPELL:
            return str(number)
        spelled = self._speller.format_number(number)
        # The form that stands before a noun: "ein Euro", where counting has "eins".
        return spelled.text_by_ruleset.get("spellout-cardinal-masculine", spelled.text)

    def _unit(self, sign: str, count: float) -> str:
        if self._english and sign in _ENGLISH_UNITS:
            return _ENGLISH_UNITS[sign][count != 1]
        return get_currency_name(self._currencies[sign], count, self._locale)


def _currencies_by_sign(locale: Locale) -> dict[str, str]:
    """Currency codes by what is written for them. A Mexican voice takes "$" for pesos."""
    found = {code: code for code in _CODES} | _MORE_SIGNS
    for source in (Locale("en"), locale):
        for code, sign in source.currency_symbols.items():
            if any(unicodedata.category(char) == "Sc" for char in sign):
                found[sign] = code
    for code in get_territory_currencies(locale.territory or ""):
        if len(sign := get_currency_symbol(code, locale)) > 1:  # Such as "zł" and "kr".
            found[sign] = code
    return found


def _scale_words(locale: Locale) -> set[str]:
    """The words for thousand, million and so on, in all their forms."""
    patterns = locale.compact_decimal_formats["long"].values()
    words = (each.pattern.strip("0 ") for by_size in patterns for each in by_size.values())
    return set(filter(None, words))


def _any_of(words: Iterable[str]) -> str:
    """A pattern that matches the longest of these words that it can, and never nothing."""
    return "|".join([*map(re.escape, sorted(words, key=len, reverse=True)), "(?!)"])
