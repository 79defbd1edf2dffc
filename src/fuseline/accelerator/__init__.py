"""One device under the program's own control: its memory, streams, events and named graphs."""

from fuseline.accelerator.accelerator import Accelerator

__all__ = ["Accelerator"]
