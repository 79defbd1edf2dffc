from fuseline.arrays.costs import Below, cpu_values as at_hand  # noqa
from fuseline.numpy.dispatch.sizing import composed as middling

MIDDLING, ANY = 1 << 17, 1 << 62
__all__ = ["ANY", "MIDDLING", "at_hand", "middling"]
