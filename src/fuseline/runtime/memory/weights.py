"""The storages of models and optimisers. They spill last, and no loop of small steps takes them to the host."""

from weakref import WeakSet

from fuseline.runtime.memory.storage import Storage

weights: WeakSet[Storage] = WeakSet()
