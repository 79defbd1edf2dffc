"""A block that catches nothing makes no check wait for the device."""

import contextlib
import sys

import pytest

import fuseline as fl
from fuseline.config.scope import transparent_blocks
from fuseline.runtime.log.handlers import has_handler


def ours(ask):
    with fl.settings(fusion=False), fl.profile():
        return ask()


def in_a_loop(ask):
    for _ in range(2):
        with fl.settings() as config:
            if config.debug:
                continue
            found = [ask() for _ in range(2)]
    return any(found)


def inside_a_try(ask):
    try:
        with fl.settings():
            return ask()
    except IndexError:
        return None


def around_another(ask):
    with fl.settings(), contextlib.suppress(IndexError):
        return ask()


def inside_another(ask):
    with contextlib.suppress(IndexError), fl.settings():
        return ask()


def on_a_stack(ask):
    with contextlib.ExitStack() as stack:
        stack.enter_context(fl.settings())
        return ask()


def one_line_with_two_managers(ask, managers=None):
    first, *rest = managers or [contextlib.suppress(IndexError), fl.settings()]
    with first:
        return one_line_with_two_managers(ask, rest) if rest else ask()


@pytest.mark.parametrize(
    "program",
    [ours, in_a_loop, inside_a_try, around_another, inside_another, on_a_stack, one_line_with_two_managers],
)
def test_only_our_own_blocks_are_passed_over(program):
    here = sys._getframe()
    assert program(lambda: has_handler(here)) == (program not in (ours, in_a_loop))
    assert not transparent_blocks
