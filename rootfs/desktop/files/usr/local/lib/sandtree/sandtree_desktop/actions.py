"""Checks a call's actions, and then performs them."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from Xlib import X
from Xlib.display import Display

from .keyboard import Keyboard, Refused
from .waiting import Waiter

Point = list[int]

WHEEL_UP, WHEEL_DOWN, WHEEL_LEFT, WHEEL_RIGHT = 4, 5, 6, 7
# Chromium takes two presses with the same time for one event, and would see no double click.
CLICK_DELAY_MS = 2
DRAG_STEPS = 10
# Programs merge moves that come together, and would then see no drag.
DRAG_STEP_SECONDS = 0.02


class Actions:
    def __init__(self, display: Display) -> None:
        self.display = display
        self.screen = display.screen()
        self.waiter = Waiter(display)
        self.keyboard = Keyboard(display, self.waiter)

    def perform(self, actions: list[dict[str, Any]]) -> None:
        for step in [self.plan(action) for action in actions]:
            step()
            # A click or a key may move the focus, and what is typed next must follow it.
            self.waiter.for_manager()

    def plan(self, action: dict[str, Any]) -> Callable[[], None]:
        match action:
            case {"move": to}:
                return partial(self.move, self.check(to))
            case {"click": {"at": at, "button": button, "count": count}}:
                return partial(self.click, self.check(at), [button] * count)
            case {"drag": {"start": start, "end": end, "button": button}}:
                return partial(self.drag, self.check(start), self.check(end) or end, button)
            case {"scroll": {"at": at, "right": right, "down": down}}:
                notches = [WHEEL_DOWN] * down + [WHEEL_UP] * -down + [WHEEL_RIGHT] * right + [WHEEL_LEFT] * -right
                return partial(self.click, self.check(at), notches)
            case {"text": text}:
                return partial(self.keyboard.type, self.keyboard.spell(text))
            case {"key": names}:
                return partial(self.keyboard.press, [self.keyboard.chord(names)])
        raise Refused("this sandbox's desktop knows no such action")

    def check(self, point: Point | None) -> Point | None:
        width, height = self.screen.width_in_pixels, self.screen.height_in_pixels
        if point and not (0 <= point[0] < width and 0 <= point[1] < height):
            raise Refused(f"{point[0]},{point[1]} is off the screen, which is {width} by {height}")
        return point

    def move(self, to: Point | None) -> None:
        if to:
            self.display.xtest_fake_input(X.MotionNotify, x=to[0], y=to[1])

    def click(self, at: Point | None, buttons: list[int]) -> None:
        self.move(at)
        for button in buttons:
            self.display.xtest_fake_input(X.ButtonPress, button, time=CLICK_DELAY_MS)
            self.display.xtest_fake_input(X.ButtonRelease, button)

    def drag(self, start: Point | None, end: Point, button: int) -> None:
        self.move(start)
        pointer = self.screen.root.query_pointer()
        x, y = pointer.root_x, pointer.root_y
        self.display.xtest_fake_input(X.ButtonPress, button)
        for step in range(1, DRAG_STEPS + 1):
            self.move([x + (end[0] - x) * step // DRAG_STEPS, y + (end[1] - y) * step // DRAG_STEPS])
            self.waiter.for_manager()
            time.sleep(DRAG_STEP_SECONDS)
        self.display.xtest_fake_input(X.ButtonRelease, button)
