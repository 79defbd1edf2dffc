"""The op table, and the scalar primitives in which its rows are written."""
