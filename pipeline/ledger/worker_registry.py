"""Records each worker's heartbeat, device and current error."""

from typing import Any

from sqlalchemy import text

from scenetag.pipeline.db.connections import Database

DEAD_WORKER_RETENTION = "1 day"


def record_heartbeat(database: Database, name: str, *, alive_seconds: float) -> None:
    with database.open_transaction() as connection:
        connection.execute(
            text(f"""
                DELETE FROM ledger.workers WHERE alive_until < now() - interval '{DEAD_WORKER_RETENTION}';
                INSERT INTO ledger.workers (name, alive_until) VALUES (:name, now() + :seconds * interval '1 second')
                ON CONFLICT (name) DO UPDATE SET alive_until = excluded.alive_until"""),
            {"name": name, "seconds": alive_seconds},
        )


def record_worker_state(database: Database, name: str, *, device: str | None, problem: str | None) -> None:
    with database.open_transaction() as connection:
        connection.execute(
            text("""
                INSERT INTO ledger.workers AS w (name, device, problem, alive_until)
                VALUES (:name, :device, :problem, now())
                ON CONFLICT (name) DO UPDATE SET device = coalesce(:device, w.device), problem = :problem"""),
            {"name": name, "device": device, "problem": problem},
        )


def list_live_workers(database: Database) -> list[dict[str, Any]]:
    with database.open_transaction() as connection:
        query = text("SELECT name, device, problem FROM ledger.workers WHERE alive_until > now() ORDER BY name")
        return [dict(row) for row in connection.execute(query).mappings()]
