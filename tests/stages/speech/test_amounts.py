import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_run_stages.speech.amounts import Amounts

amounts = functools.cache(Amounts)


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("It costs $4.50.", "It costs four dollars and fifty cents."),
        ("$1.00, $1.01, $.99", "one dollar, one dollar and one cent, ninety-nine cents"),
        ("$1,999", "one thousand nine hundred ninety-nine dollars"),
        ("£3.05 or 5 € or ¥500", "three pounds and five pence or five euros or five hundred yen"),
        ("₹1,00,000", "one hundred thousand rupees"),
        ("USD 20, CA$5, CHF 4.50", "twenty US dollars, five Canadian dollars, 4.50 Swiss francs"),
        ("$1.5 million, $3bn", "1.5 million dollars, three billion dollars"),
        ("$5-$10 or $5-10M", "five to ten dollars or five to ten million dollars"),
        ("$0.50-$2", "fifty cents to two dollars"),
        ("-$5 or $-1", "minus five dollars or minus one dollar"),
        ("a $5 bill", "a five dollar bill"),
        ("~$5 (~ €2), about ~3 km", "about five dollars (about two euros), about 3 km"),
        ("5~10 files in ~/2024, HEAD~1", "5 to 10 files in ~/2024, HEAD~1"),
        ("$5 dollars", "five dollars"),
        ("in 2020 $5 more", "in 2020 five dollars more"),
        ("$3.499", "3.499 dollars"),
        ("$" + "9" * 30, "9" * 30 + " dollars"),
        ("2 * 3, 2*3", "2 \N{MULTIPLICATION SIGN} 3, 2 \N{MULTIPLICATION SIGN} 3"),
        ("a < b, x>3, x^2", "a less than b, x greater than 3, x to the power of 2"),
        ("So 5 - 3 = 2, and x - 2y = 0", "So 5 minus 3 = 2, and x minus 2y = 0"),
        ("$5/month, $1/$2", "five dollars per month, one dollar/two dollars"),
        ("Add $2x$ to $5 + 3 = 8$ or $$x = 2$$.", "Add 2x to 5 + 3 = 8 or x = 2."),
        ("$2\\pi r^2$ costs $3", "2 pi r to the power of 2 costs three dollars"),
        ("$5 or 6$, $7 (US$)", "five dollars or six dollars, seven dollars (US$)"),
        ("PHP 8, $HOME/$USER, $1.2.3, List<int>", None),
        ("File > Save takes 5 - 10 minutes - if x = 1", None),
        ("Answer - 2 + 2 = 4", None),
    ],
)
def test_english_amounts(written, spoken):
    assert amounts("en_US").spell_out(written) == (spoken or written)


@pytest.mark.parametrize(
    ("locale", "written", "spoken"),
    [
        ("de_DE", "4,50 € oder 1 €", "vier Euro fünfzig oder ein Euro"),
        ("de_DE", "1.200 €, -3 €", "eintausendzweihundert Euro, minus drei Euro"),
        ("de_DE", "€ 1,5 Milliarden, a < b", "1,5 Milliarden Euro, a < b"),
        ("fr_FR", "1 200,50 €", "mille deux cents euros cinquante"),
        ("es_MX", "$21", "veintiún pesos mexicanos"),
        ("pl_PL", "2 zł, 5 zł", "dwa złote polskie, pięć złotych polskich"),
        ("de_XX", "2 €", "zwei Euro"),
        ("cmn", "$5", "$5"),
    ],
)
def test_other_languages_get_their_own_words(locale, written, spoken):
    assert amounts(locale).spell_out(written) == spoken


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from([*"$€01.,'- k٣", "000", "a ", " million"])).map("".join),
    st.sampled_from(["en_US", "de_CH", "fr_FR", "ru_RU", "zh_CN", "ar_JO", "ml_IN"]),
)
def test_the_words_around_any_amount_stay(text, locale):
    spoken = amounts(locale).spell_out(f"Before {text} after")
    assert spoken.startswith("Before ") and spoken.endswith(" after")
