"""The embedded Postgres: started on demand, private to its user, and stopped when its last command ends."""
