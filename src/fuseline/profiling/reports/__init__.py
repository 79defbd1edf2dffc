"""A profile as a table, a trace and a page. Each is a pure function of its `Figures`."""
