"""Devices behind one protocol. A platform's libraries are imported only when it is asked for."""
