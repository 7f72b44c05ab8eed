"""Presses keys, by X keysym.

A keysym that the layout lacks is lent a spare key. A program looks a key up only when it gets round to the press, so
the loan lasts until the window has caught up. `xdotool` doesn't wait, and types wrong characters on a busy machine.
"""

import ctypes
import unicodedata

from Xlib import XK, X
from Xlib.display import Display

from .waiting import Waiter

Chord = list[int]

# F13 to F24 and the keys before them, which few keyboards have.
SPARE_KEYS = range(183, 203)
ALIASES = {
    "alt": "Alt_L",
    "control": "Control_L",
    "ctrl": "Control_L",
    "enter": "Return",
    "esc": "Escape",
    "meta": "Meta_L",
    "shift": "Shift_L",
    "super": "Super_L",
}
CONTROLS = {"\n": XK.XK_Return, "\r": XK.XK_Return, "\t": XK.XK_Tab}
UNICODE_KEYSYMS = 0x1000000
ANY_CASE = 1


class Refused(Exception):
    """The input doesn't fit the screen or the keyboard. The message holds no typed text."""


class Keyboard:
    def __init__(self, display: Display, waiter: Waiter) -> None:
        self.display = display
        self.waiter = waiter
        first, last = display.display.info.min_keycode, display.display.info.max_keycode
        self.layout = dict(enumerate(display.get_keyboard_mapping(first, last - first + 1), first))
        own = [(key, keysyms) for key, keysyms in reversed(self.layout.items()) if key not in SPARE_KEYS]
        plain = {keysyms[0]: [key] for key, keysyms in own}
        self.shift = plain[XK.XK_Shift_L]
        # The keys to hold for each keysym.
        self.keys = {keysyms[1]: [*self.shift, key] for key, keysyms in own} | plain
        self.loans: dict[int, int] = {}

    def spell(self, text: str) -> list[Chord]:
        chords = []
        for character in text.replace("\r\n", "\n"):
            code = ord(character)
            if character not in CONTROLS and unicodedata.category(character) == "Cc":
                raise Refused(f"the control character U+{code:04X} can't be typed; press its key instead")
            chords.append([CONTROLS.get(character, code if code < 0x100 else UNICODE_KEYSYMS + code)])
        return chords

    def chord(self, names: str) -> Chord:
        look_up = ctypes.CDLL("libxkbcommon.so.0").xkb_keysym_from_name
        chord = []
        for name in names.split("+"):
            full = ALIASES.get(name.lower(), name).encode()
            chord.append(look_up(full, 0) or look_up(full, ANY_CASE))
            if not chord[-1]:
                raise Refused(f'no key is named "{name}"; keys are X keysyms, such as Return, Page_Down or plus')
        if len(set(chord) - self.keys.keys()) > len(SPARE_KEYS):
            raise Refused("those are too many keys to press together")
        return chord

    def type(self, chords: list[Chord]) -> None:
        locked = self.display.screen().root.query_pointer().mask & X.LockMask
        toggle = [[XK.XK_Caps_Lock]] if locked else []
        self.press(toggle + chords + toggle)

    def press(self, chords: list[Chord]) -> None:
        batch: list[Chord] = []
        lacking: set[int] = set()
        for chord in chords:
            wanted = {keysym for keysym in chord if keysym not in self.keys}
            if len(lacking | wanted) > len(SPARE_KEYS):
                self.press_batch(batch, lacking)
                batch, lacking = [], set()
            batch.append(chord)
            lacking |= wanted
        self.press_batch(batch, lacking)
        self.lend({})

    def press_batch(self, chords: list[Chord], lacking: set[int]) -> None:
        loans = dict(zip(lacking, SPARE_KEYS, strict=False))
        self.lend(loans)
        for chord in chords:
            keys = dict.fromkeys(key for keysym in chord for key in self.keys.get(keysym) or [loans[keysym]])
            for key in keys:
                self.display.xtest_fake_input(X.KeyPress, key)
            for key in reversed(keys):
                self.display.xtest_fake_input(X.KeyRelease, key)
            self.display.flush()
        if loans:
            self.waiter.for_focused_window()

    def lend(self, loans: dict[int, int]) -> None:
        """Ends the loans before. It is one request, since every program reads the whole layout again after each."""
        if loans or self.loans:
            # Given once, a capital letter would need Shift.
            layout = self.layout | {key: [keysym, keysym] for keysym, key in loans.items()}
            self.display.change_keyboard_mapping(SPARE_KEYS.start, [layout[key][:2] for key in SPARE_KEYS])
        self.loans = loans
