"""Native forms of the operations of Python and NumPy. A form takes values, adds code, and may raise Unsupported."""
