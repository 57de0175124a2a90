"""The alternatives that scenetag is compared with. Each is a standalone program."""
