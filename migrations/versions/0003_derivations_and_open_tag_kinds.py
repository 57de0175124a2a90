"""Allows any tag kind, and records the version of every derivation for each content."""

from alembic import op

revision = "0003"
down_revision = "0002"

STATEMENTS = """
ALTER TABLE ledger.tags DROP CONSTRAINT tags_kind_check;
ALTER TABLE ledger.tag_groups DROP CONSTRAINT tag_groups_kind_check;

-- The fingerprint of each derivation that has been applied, by name.
ALTER TABLE ledger.contents RENAME scenes_derived_by TO derivations;
ALTER TABLE ledger.contents
    ALTER derivations TYPE jsonb USING jsonb_strip_nulls(jsonb_build_object('scene head', derivations)),
    ALTER derivations SET DEFAULT '{}',
    ALTER derivations SET NOT NULL;
"""


def upgrade() -> None:
    op.execute(STATEMENTS)
