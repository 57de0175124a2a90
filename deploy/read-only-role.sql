-- The group scenetag_reader, whose members may query and search scenetag's relations, and change nothing.
-- Run this in scenetag's database after `scenetag migrate`, as the same role. It is safe to run again.

DO $$
DECLARE
    target text;
BEGIN
    IF to_regrole('scenetag_reader') IS NULL THEN
        CREATE ROLE scenetag_reader NOLOGIN;
    END IF;

    -- This file's versions up to 0.2.0 granted every table in public. Their default privilege identifies them, so
    -- this step runs once, and what you grant to the group afterwards is kept.
    FOR target IN
        SELECT DISTINCT defaclrole::regrole::text FROM pg_default_acl, aclexplode(defaclacl)
        WHERE defaclnamespace = 'public'::regnamespace AND defaclobjtype = 'r' AND grantee = 'scenetag_reader'::regrole
    LOOP
        EXECUTE format(
            'ALTER DEFAULT PRIVILEGES FOR ROLE %s IN SCHEMA public REVOKE SELECT ON TABLES FROM scenetag_reader', target);
    END LOOP;
    IF FOUND THEN
        FOR target IN
            SELECT DISTINCT oid::regclass::text FROM pg_class, aclexplode(relacl)
            WHERE relnamespace = 'public'::regnamespace AND relkind <> 'S' AND grantee = 'scenetag_reader'::regrole
        LOOP
            EXECUTE format('REVOKE SELECT ON %s FROM scenetag_reader', target);
        END LOOP;
    END IF;

    -- `scenetag migrate` grants the views that later releases add.
    FOR target IN SELECT name FROM ledger.public_relations LOOP
        EXECUTE format('GRANT SELECT ON %s TO scenetag_reader', target::regclass);
    END LOOP;
END
$$;

-- Commands such as `scenetag search` query the ledger's tables directly. The views and SQL functions do not need this.
GRANT USAGE ON SCHEMA public, ledger TO scenetag_reader;
GRANT SELECT ON ALL TABLES IN SCHEMA ledger TO scenetag_reader;
ALTER DEFAULT PRIVILEGES IN SCHEMA ledger GRANT SELECT ON TABLES TO scenetag_reader;
