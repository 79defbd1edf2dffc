"""How fuseline meets other code: running a script, redirecting its imports, calls of libraries, and DLPack."""
