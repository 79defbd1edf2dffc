"""Log the messages that the setting `verbose` turns on, at the level INFO."""

import logging

from fuseline.profiling import figures
from fuseline.profiling.history import Record

_NAMED = 3  # kernels of a plan


def say(message: str) -> None:
    """A program that has set up no logging still sees it, and one that has chosen a level for us keeps that."""
    logger = logging.getLogger("fuseline")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if logger.hasHandlers():
        logger.info("%s", message)
    elif logger.isEnabledFor(logging.INFO):
        logging.StreamHandler().emit(logging.makeLogRecord({"msg": f"fuseline: {message}"}))


def described(record: Record) -> str:
    commands = record.work.commands
    took = "" if record.seconds is None else f", {sum(record.seconds) * 1e3:.3f} ms"
    if record.work.kind == figures.KERNEL:
        names = list(dict.fromkeys(command.name for command in commands))
        more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        count = f"{len(commands)} kernel{'s' * (len(commands) != 1)}"
        return f"{commands[0].device} ran {count}: {', '.join(names[:_NAMED])}{more}{took}"
    kind, name, device, _, shares, *_ = commands[0]
    what = f"{kind} of {record.nbytes:,} bytes on {device}" if kind in figures.COPIES else f"{kind}: {name}"
    return f"{what}{''.join(f' ({line})' for line, _ in shares[:1])}{took}"
