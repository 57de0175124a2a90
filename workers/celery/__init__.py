"""The Celery app, its child process, health, logs and metrics."""
