"""About how many tokens a text takes, without a tokenizer.

A tokenizer starts a new token where one kind of character meets another, so each character is
priced by its kind and the kind before it, with a supplement for scripts other than Latin.
Prices are in hundredths of a token. `benchmarks/token_fit.py` fits them to run a little over
o200k_base, and `benchmarks/token_count.py` checks them on other texts.
"""

import re
import string

# There are sixteen kinds, so that a pair of them fits in a byte.
_ASCII_KINDS = (
    "aeiou",
    "hnrst",
    "bcdfglmpwy",
    "jkqvxz",
    "AEIOU",
    "BCDFGHJKLMNPQRSTVWXYZ",
    string.digits,
    " ",
    "\t",
    "\n\r",
    "\"',:",
    "#*-=_/",
    "().;",
)
_OTHER_ASCII, _ACCENTED, _OTHER_SCRIPT = 13, 14, 15

# A row for the kind before, and a column for the character's own, both in the order above.
# fmt: off
PAIR_PRICES = bytes((
     27,   2,  17,  53,  80, 126, 100,  77,  99, 180,  83,  61,  67,   2,   2,   2,  # vowel
      5,  22,  58,  30,  80,  80, 181,  59,  80, 176,  70,  28,  63,  72,  80,   2,  # hnrst
      2,  15,  76,  63,  80,  80, 119,   3,  80,  80, 109,  14,  41, 112,  80,   2,  # consonant
     27,  15,   2, 120,  80, 115, 175,  80,  80,  80,  98,  60, 123,  80,  80,  80,  # jkqvxz
     15,  15,  15,  15,  71,   2, 200,  51,  80,  80,  80,  80,  80,  80,  80,  80,  # capital vowel
     33,  15,   2, 120,  28,  51, 115,   2,  80,  80, 155,  74, 117, 140,  80,  80,  # capital
     56,  80,  80,  84,  80, 180,  34,  58,  80,  80,  80,  56,  80,   4,  80,  80,  # digit
     15,   2,   2, 101,   2,  27, 130,  80,  80,  44,  42,  93,  70,  33,  80,  26,  # space
     80,  29,  80,  77,  80,  80, 200,  80,   9,  62,  96, 180,  80,  87,  80, 132,  # gap
     50,  80,  80,  80, 124, 116, 100,  80,  80,   7,  80,  50,  50, 113,  80,  50,  # newline
    105,  80,   2, 145,  84, 117, 100,  73, 140,  37,   2,  77,  80,   2,  80, 171,  # quote
     39,  81,  33,  80,   2,   2, 150,  25,  80,  11,  19,   7,  59, 113,  80, 180,  # rule
     35,   2,  83,   2,  87,  27, 114,  80, 165,   5,   2,  78,  36,  80,  80,  71,  # bracket
     80, 180,  94,  80,  94, 180, 100,  79, 124,   2,  53,  80,  51,  90,  80, 105,  # other ASCII
      2,   2, 174,  80,  80,  80, 100,  80,  80,  80,  80,  80,  80,  80,  80,   2,  # accented
     23,   2,   2,  80,  80,  80, 100,   2,  80, 101,  80,  80,  80,  87,  80,   0,  # other script
))
# fmt: on

# By a code point's high byte in UTF-16: first, last, supplement.
SCRIPT_PRICES = (
    (0x01, 0x01, 20),  # Latin, extended
    (0x03, 0x03, 42),  # Greek
    (0x04, 0x04, 30),  # Cyrillic
    (0x05, 0x05, 40),  # Armenian, Hebrew
    (0x06, 0x06, 37),  # Arabic
    (0x09, 0x09, 36),  # Devanagari, Bengali
    (0x0A, 0x0A, 61),  # Gurmukhi, Gujarati
    (0x0B, 0x0D, 45),  # Tamil to Sinhala
    (0x0E, 0x0E, 44),  # Thai
    (0x10, 0x10, 38),  # Georgian
    (0x1E, 0x1E, 20),  # Vietnamese
    (0x20, 0x20, 48),  # Punctuation
    (0x25, 0x25, 100),  # Box drawing
    (0x30, 0x30, 66),  # Kana, CJK punctuation
    (0x4E, 0x9F, 159),  # Han
    (0xAC, 0xD7, 65),  # Hangul
    (0xD8, 0xDF, 129),  # Half an emoji
    (0xFF, 0xFF, 101),  # Full-width forms
)
UNLISTED_SCRIPT_PRICE = 250  # A script that the vocabulary lacks is spelt out byte by byte.

# These mostly join a neighbour in one token, where a rare character takes two by itself.
COMMON_HAN = frozenset(
    "一万三上下不专世业东个中丰为主久么之乐了争事二于五亚交产京人亿什今介代以们件价任企伊优会"
    "传位体何作使例保信值假做偷元先免入全公六关其内册准出分划创利到制前力功加务动助势包化北区"
    "十午华单南博卡去县参友双发取口另可台号司合同名后吗告员和品哪商四回因国图在地场址坛型城基"
    "堂增备复外多夜大天奇奖女好如妇妻委娱婷子字存学安完官定宝实客家容对导小少展属工巧市布常幕"
    "平年幸广庆应度建开式当录彩影律得微心快态怎性总息情意戏成我户所手技投报拍招持指据接推提播"
    "改放政教数整文料新方无日时明易星是更最月有服期本机权来极果查标样格案棋模次欧正此比民水求"
    "江河法注洲活流测海消清港游源澳点然片版牌物特狠玩环现球理生用申电男登百的目直相看真知码破"
    "确碰示社神票福科程空站竞第算管米类精系级线组经结统综编网置美老者联肖育能腾自至色苏荐获营"
    "蕉行表装西要观规视解计认讯记论设证评话询说请读财责购费资赌赛赢走超足路车软载输过运近返这"
    "进送选通速道部都里重量金钱银链长门间闻阳际限院除集霸青靠面韩音页预领频题首香马验骗高黄龙"
)
COMMON_HAN_DISCOUNT = 113

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# A run of spaces takes a token, as a tab does, while a single space joins the next word.
_GAP = re.compile(rb"  {1,63}")
_CHUNK = 65_536  # Working memory stays small, however long the text.


def count_text(text: str) -> int:
    """About how many tokens `text` takes, erring high."""
    price = sum(_price(text[at : at + _CHUNK]) for at in range(0, len(text), _CHUNK))
    return -(-price // 100)


def kind_pairs(text: str) -> bytes:
    """A byte for each character: the kind before it in the high half, and its own in the low."""
    data = _GAP.sub(b"\t", text.encode(errors="replace"))
    kinds = (b"\n" + data).translate(_KINDS, _CONTINUATION_BYTES)
    # Shifting one long integer pairs all the neighbours at once, with no loop in Python.
    number = int.from_bytes(kinds)
    return (number | number >> 4).to_bytes(len(kinds))[1:]


def high_bytes(text: str) -> bytes:
    """The high byte of each UTF-16 code unit, which tells its script."""
    return text.encode("utf-16-be", "surrogatepass")[::2]


def _price(text: str) -> int:
    price = sum(kind_pairs(text).translate(PAIR_PRICES))
    if not text.isascii():
        price += sum(high_bytes(text).translate(_SUPPLEMENTS))
        price -= sum(map(COMMON_HAN.__contains__, text)) * COMMON_HAN_DISCOUNT
    return price


def _kinds() -> bytes:
    table = bytearray([_OTHER_ASCII] * 128 + [_OTHER_SCRIPT] * 128)
    table[0xC3:0xC6] = [_ACCENTED] * 3
    for kind, characters in enumerate(_ASCII_KINDS):
        for byte in characters.encode():
            table[byte] = kind
    return bytes(table)


def _supplements() -> bytes:
    table = bytearray([0] + [UNLISTED_SCRIPT_PRICE] * 255)
    for first, last, price in SCRIPT_PRICES:
        table[first : last + 1] = [price] * (last + 1 - first)
    return bytes(table)


_KINDS = _kinds()
_SUPPLEMENTS = _supplements()
