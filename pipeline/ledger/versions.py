"""The current version of each model and derivation, which stored results must match."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import SCHEMA_REVISION, Database, build_outdated_schema_error, get_schema_revision
from scenetag.pipeline.db.locks import Lock, acquire_locks
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.records import Versions
from scenetag.pipeline.setting_names import PREFIX

# SQL: the content `c` lacks current results of a model in the array {models}.
LACKS_RESULTS = """EXISTS (
    SELECT FROM ledger.versions v
    WHERE v.is_current AND v.model = ANY({models}) AND c.versions ->> v.model IS DISTINCT FROM v.version)"""

# The names of the settings, such as `objects_model`, that select a custom head, by model or derivation name.
CustomSettings = Mapping[str, Sequence[str]]

_MAKE_CURRENT = text("""
    INSERT INTO ledger.versions VALUES (:model, :version, true, CAST(:settings AS text[]))
    ON CONFLICT (model, version) DO UPDATE SET custom_settings = excluded.custom_settings;
    UPDATE ledger.versions SET is_current = (version = :version) WHERE model = :model""")


def get_current_versions(connection: Connection) -> Versions:
    rows = connection.execute(text("SELECT model, version FROM ledger.versions WHERE is_current"))
    return {row.model: row.version for row in rows}


def require_adoptable_versions(
    database: Database, installed_versions: Versions, custom_settings: CustomSettings | None = None
) -> None:
    """Raises ScenetagError if `adopt_versions` would."""
    with database.open_transaction() as connection:
        _check_adoptable_versions(connection, installed_versions, custom_settings or {})


def _check_adoptable_versions(
    connection: Connection, installed_versions: Versions, custom_settings: CustomSettings
) -> None:
    query = text("SELECT model, version, is_current, custom_settings FROM ledger.versions ORDER BY 3 DESC, 1")
    for model, version, is_current, required_settings in connection.execute(query):
        unset_settings = set(required_settings) - set(custom_settings.get(model, ()))
        if is_current and unset_settings and installed_versions.get(model, version) != version:
            raise ScenetagError(
                f"The library is tagged with a custom head ({version}), but {PREFIX}{min(unset_settings).upper()} "
                "does not select one here. Set it to that model's directory, in cron's environment too. "
                "To tag the photos again with the shipped head, add --allow-earlier-models."
            )
        if not is_current and installed_versions.get(model) == version:
            raise ScenetagError(
                f"Version {version} of model {model} is retired; the current version is "
                f"{get_current_versions(connection)[model]}. Upgrade scenetag or select the current model. "
                "To go back and tag the photos again, add --allow-earlier-models."
            )


def adopt_versions(
    database: Database,
    installed_versions: Versions,
    custom_settings: CustomSettings | None = None,
    *,
    allow_earlier: bool = False,
) -> None:
    """Makes `installed_versions` current. Only producers call it.

    A retired version, or a shipped head in place of a custom one, requires `allow_earlier`.
    """
    custom_settings = custom_settings or {}
    with database.open_transaction() as connection:
        acquire_locks(connection, Lock.PLAN)
        if not allow_earlier:
            _check_adoptable_versions(connection, installed_versions, custom_settings)
        for model, version in installed_versions.items():
            settings = list(custom_settings.get(model, ()))
            connection.execute(_MAKE_CURRENT, {"model": model, "version": version, "settings": settings})


def require_current_versions(connection: Connection, installed_versions: Versions) -> None:
    """Raises ScenetagError if the schema or an installed version is not current. Locks both for the transaction.

    A name that this installation lacks is no conflict: the next refresh by an installation that has the derivation
    applies it, and `claim_batch` refuses photos that require a missing model.
    """
    acquire_locks(connection, Lock.MIGRATION, Lock.PLAN, shared=True)
    if (revision := get_schema_revision(connection)) != SCHEMA_REVISION:
        raise build_outdated_schema_error(revision)
    for model, version in get_current_versions(connection).items():
        if installed_versions.get(model, version) != version:
            raise ScenetagError(
                f"The database requires version {version} of model {model}, but this installation has "
                f"{installed_versions[model]}. Install the producer's release, and set the SCENETAG_*_MODEL "
                "variables to the same model directories. If this one is newer, run `scenetag backfill`."
            )
