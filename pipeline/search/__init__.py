"""Search queries, shared by the command line, the gallery and exports."""
