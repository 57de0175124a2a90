"""Connections, tables, migration, backups and the embedded server."""
