-- pglock's record, format 1. Applying this again repairs its keys, indexes and grants.
-- To undo it:
--   DROP VIEW pglock.own_runs, pglock.unfinished_runs, pglock.expired_runs;
--   DROP TABLE pglock.runs, pglock.format_1;
--   DROP SCHEMA pglock;
DO $pglock$
DECLARE
    callers_path pg_catalog.text := pg_catalog.current_setting('search_path');
    callers_role pg_catalog.text := pg_catalog.current_setting('role');
    -- From PostgreSQL 16, whoever creates a role is a member of it, and yet may not become it.
    may_become pg_catalog.text;
    relations pg_catalog.oid[];
    old_owners pg_catalog.oid[];
    new_owner pg_catalog.oid;
    is_new pg_catalog.bool;
    takes_over pg_catalog.bool;
    found_name pg_catalog.text;
    item pg_catalog.record;
BEGIN
    -- The database's owner can put operators and functions of its own on the usual path.
    SET LOCAL search_path = pg_catalog, pg_temp;
    SET LOCAL role = none;
    may_become := CASE WHEN current_setting('server_version_num')::int < 160000 THEN 'MEMBER' ELSE 'SET' END;
    -- Two of these at once take turns.
    PERFORM pg_advisory_xact_lock(1885826051, 0);

    relations := ARRAY(
        SELECT oid FROM pg_class
        WHERE relnamespace = to_regnamespace('pglock')
            AND relname IN ('runs', 'format_1', 'own_runs', 'unfinished_runs', 'expired_runs'));
    old_owners := ARRAY(
        SELECT relowner FROM pg_class WHERE oid = ANY (relations)
        UNION
        SELECT nspowner FROM pg_namespace WHERE nspname = 'pglock');
    is_new := NOT EXISTS (SELECT FROM pg_class WHERE oid = ANY (relations) AND relname = 'runs');
    IF NOT is_new AND (
        SELECT count(*) FROM pg_class
        WHERE oid = ANY (relations) AND relname IN ('runs', 'format_1') AND relkind = 'r') < 2
    THEN
        RAISE 'pglock.runs is not in format 1: a later pglock or another program made it';
    END IF;

    -- Its owner can have every writer run code. So it goes to the role that most others trust.
    IF (SELECT rolsuper FROM pg_roles WHERE rolname = session_user) THEN
        SELECT oid INTO new_owner FROM pg_roles
        WHERE rolsuper AND (oid = ALL (old_owners) AND NOT is_new OR rolname = session_user)
        ORDER BY rolname = session_user;
    ELSIF NOT is_new AND EXISTS (
        SELECT FROM unnest(old_owners) owner WHERE NOT pg_has_role(owner, may_become))
    THEN
        -- It is somebody else's, and stays as it is.
        PERFORM set_config('role', callers_role, true), set_config('search_path', callers_path, true);
        RETURN;
    ELSE
        SELECT datdba::regrole INTO found_name FROM pg_database
        WHERE datname = current_database() AND pg_has_role(datdba, 'MEMBER')
            AND NOT pg_has_role(datdba, may_become);
        IF FOUND AND is_new THEN
            RAISE 'it is to belong to the database''s owner, whom this role may not become; '
                'first run GRANT % TO %', found_name, quote_ident(session_user);
        END IF;
        SELECT datdba INTO new_owner FROM pg_database
        WHERE datname = current_database() AND pg_has_role(datdba, may_become)
            AND NOT EXISTS (SELECT FROM pg_roles WHERE rolsuper AND oid = ANY (old_owners));
        new_owner := COALESCE(
            new_owner, old_owners[1], (SELECT oid FROM pg_roles WHERE rolname = session_user));
    END IF;
    takes_over := NOT is_new AND new_owner <> ANY (old_owners);

    IF is_new THEN
        SELECT pubname INTO found_name FROM pg_publication WHERE puballtables;
        IF FOUND THEN
            RAISE 'publication "%" has all tables, so a new table would stop its subscribers; '
                'have it list its tables or schemas instead, or keep the locks and the record in '
                'another database with --lock-db', found_name;
        END IF;
        SELECT relname INTO found_name FROM pg_class WHERE relnamespace = to_regnamespace('pglock');
        IF FOUND THEN
            RAISE 'the schema pglock already has "%", and must be pglock''s alone; move that, '
                'or keep the locks and the record in another database with --lock-db', found_name;
        END IF;
    END IF;
    IF (is_new OR takes_over) AND EXISTS (
        SELECT FROM pg_roles r
        WHERE rolname = 'pglock' AND strpos(COALESCE(
            (SELECT setting FROM pg_db_role_setting, unnest(setconfig) setting
             WHERE setting LIKE 'search\_path=%' AND setrole IN (0, r.oid)
                 AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
             ORDER BY setrole DESC, setdatabase DESC LIMIT 1),
            '$user'), '$user') > 0)
    THEN
        RAISE 'a role is called pglock, and its own tables would land in the record''s schema; '
            'first run ALTER ROLE pglock SET search_path = public, or rename the role';
    END IF;

    IF to_regnamespace('pglock') IS NOT NULL AND new_owner <> ANY (old_owners) THEN
        EXECUTE format('ALTER SCHEMA pglock OWNER TO %s', new_owner::regrole);
        FOR item IN SELECT unnest(relations)::regclass AS name LOOP
            EXECUTE format('ALTER TABLE %s OWNER TO %s', item.name, new_owner::regrole);
        END LOOP;
    END IF;
    PERFORM set_config('role', pg_get_userbyid(new_owner), true);
    IF to_regnamespace('pglock') IS NULL THEN
        CREATE SCHEMA pglock;
    END IF;

    -- The old owner's tables are read once, without whatever could run that role's code, and dropped.
    IF takes_over THEN
        SET LOCAL row_security = off;
        SET LOCAL constraint_exclusion = off;
        SET LOCAL DateStyle = ISO;
        DROP VIEW IF EXISTS pglock.own_runs, pglock.unfinished_runs, pglock.expired_runs;
        FOR item IN
            SELECT format('ALTER TABLE ONLY %s DROP CONSTRAINT %I', conrelid::regclass, conname) AS command
            FROM pg_constraint WHERE conrelid = ANY (relations) AND contype IN ('p', 'u', 'x')
            UNION ALL
            SELECT format('DROP INDEX IF EXISTS %s', indexrelid::regclass)
            FROM pg_index WHERE indrelid = ANY (relations)
                AND indexrelid NOT IN (SELECT conindid FROM pg_constraint WHERE conrelid = indrelid)
            UNION ALL
            SELECT format('DROP STATISTICS %s.%I', stxnamespace::regnamespace, stxname)
            FROM pg_statistic_ext WHERE stxrelid = ANY (relations)
            UNION ALL
            SELECT format('ALTER TABLE %s DISABLE ROW LEVEL SECURITY', oid::regclass)
            FROM pg_class WHERE oid = ANY (relations) AND relkind = 'r'
        LOOP
            EXECUTE item.command;
        END LOOP;
        ALTER TABLE pglock.runs RENAME TO old_runs;
        ALTER TABLE pglock.format_1 RENAME TO old_format_1;
        IF (SELECT count(*) FROM pg_class WHERE oid = ANY (relations) AND relkind = 'r'
                AND oid IN ('pglock.old_runs'::regclass, 'pglock.old_format_1'::regclass)) < 2
        THEN
            RAISE 'the record changed while it was being taken over';
        END IF;
    END IF;

    IF is_new OR takes_over THEN
        CREATE TABLE pglock.runs (
            run uuid NOT NULL,
            key text NOT NULL,
            name text,
            mode text NOT NULL,
            slot int,
            lease interval NOT NULL,
            once text,
            tag text,
            role text NOT NULL DEFAULT session_user,
            host text,
            pid int,
            program text,
            started timestamptz NOT NULL DEFAULT clock_timestamp(),
            ended timestamptz,
            outcome text,
            status int,
            waited_out boolean NOT NULL DEFAULT false
        );
        -- Its name is the format's version.
        CREATE TABLE pglock.format_1 (created timestamptz NOT NULL);
    END IF;
    IF takes_over THEN
        -- format() calls only a type's output function, where a cast could be the old owner's.
        FOR item IN
            SELECT relname, string_agg(
                format('CASE num_nulls(%1$I) WHEN 0 THEN format(''%%s'', %1$I) END::%2$s',
                    attname, atttypid::regtype),
                ', ' ORDER BY attnum) AS columns
            FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
            WHERE c.oid IN (to_regclass('pglock.runs'), to_regclass('pglock.format_1')) AND attnum > 0
            GROUP BY relname
        LOOP
            EXECUTE format(
                'INSERT INTO pglock.%1$s SELECT %2$s FROM ONLY pglock.old_%1$s', item.relname, item.columns);
        END LOOP;
        DROP TABLE pglock.old_runs, pglock.old_format_1;
    END IF;
    SELECT pg_get_userbyid(proowner) INTO found_name
    FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
    WHERE tgrelid = ANY (relations) AND NOT pg_has_role(proowner, new_owner, 'MEMBER');
    IF FOUND THEN
        RAISE 'it has a trigger of %''s, which other roles would run; drop the trigger', found_name;
    END IF;

    -- Only what is missing is made, so that a record in use is not locked.
    IF NOT EXISTS (SELECT FROM pglock.format_1) THEN
        INSERT INTO pglock.format_1 VALUES (clock_timestamp());
    END IF;
    IF to_regclass('pglock.format_1_pkey') IS NULL THEN
        ALTER TABLE pglock.format_1 ADD CONSTRAINT format_1_pkey PRIMARY KEY (created);
    END IF;
    IF to_regclass('pglock.runs_pkey') IS NULL THEN
        ALTER TABLE pglock.runs ADD CONSTRAINT runs_pkey PRIMARY KEY (run, key);
    END IF;
    IF to_regclass('pglock.runs_by_key') IS NULL THEN
        CREATE INDEX runs_by_key ON pglock.runs (key, started);
    END IF;
    IF to_regclass('pglock.runs_unfinished') IS NULL THEN
        CREATE INDEX runs_unfinished ON pglock.runs (key) WHERE ended IS NULL AND NOT waited_out;
    END IF;
    IF to_regclass('pglock.runs_by_id') IS NULL THEN
        CREATE INDEX runs_by_id ON pglock.runs (key, once) WHERE once IS NOT NULL;
    END IF;
    IF to_regclass('pglock.runs_by_age') IS NULL THEN
        CREATE INDEX runs_by_age ON pglock.runs (started) WHERE once IS NULL;
    END IF;
    IF to_regclass('pglock.runs_of_periods') IS NULL THEN
        CREATE INDEX runs_of_periods ON pglock.runs (started) WHERE once LIKE '%/P%';
    END IF;

    -- Other roles change the table only through these views.
    IF to_regclass('pglock.own_runs') IS NULL THEN
        CREATE VIEW pglock.own_runs AS
            SELECT run, ended, outcome, status FROM pglock.runs
            WHERE role = session_user AND ended IS NULL;
    END IF;
    IF to_regclass('pglock.unfinished_runs') IS NULL THEN
        CREATE VIEW pglock.unfinished_runs AS
            SELECT run, key, waited_out FROM pglock.runs
            WHERE ended IS NULL AND NOT waited_out;
    END IF;
    -- The view that 0.3 made lets IDs expire, and has no CASE.
    IF COALESCE(pg_get_viewdef(to_regclass('pglock.expired_runs')), '') NOT LIKE '%CASE%' THEN
        CREATE OR REPLACE VIEW pglock.expired_runs AS
            SELECT ctid AS place FROM pglock.runs
            WHERE (ended IS NOT NULL OR waited_out)
                AND CASE WHEN once IS NULL THEN true
                 -- The ID of a period can go once that is long over.
                 WHEN once ~ '^[0-9]{4}-[0-9]{2}-[0-9]{2}(T[0-9:]+Z?)?/P(1[DWM]|T[0-9]{1,5}[HMS])$'
                   THEN started < now() - 2 * split_part(once, '/', 2)::interval
                 ELSE false END
                AND (started < now() - interval '90 days' OR started < (
                    SELECT started FROM pglock.runs newer WHERE newer.key = runs.key
                    ORDER BY started DESC OFFSET 999 LIMIT 1));
    END IF;

    -- An event trigger may turn on row security for each new table, which would stop every run.
    FOR item IN
        SELECT oid::regclass AS name FROM pg_class
        WHERE relnamespace = to_regnamespace('pglock') AND relname IN ('runs', 'format_1') AND relrowsecurity
    LOOP
        EXECUTE format('ALTER TABLE %s DISABLE ROW LEVEL SECURITY', item.name);
        IF (SELECT relrowsecurity FROM pg_class WHERE oid = item.name) THEN
            RAISE 'an event trigger keeps row security on for %; have it pass over the schema pglock', item.name;
        END IF;
    END LOOP;

    -- Default privileges may have handed out more, and TRIGGER is as good as ownership.
    FOR item IN
        SELECT DISTINCT 'TABLE ' || c.oid::regclass AS object, grantee
        FROM pg_class c, aclexplode(relacl)
        WHERE relnamespace = to_regnamespace('pglock') AND grantee <> relowner
            AND relname IN ('runs', 'format_1', 'own_runs', 'unfinished_runs', 'expired_runs')
        UNION
        SELECT 'SCHEMA pglock', grantee FROM pg_namespace, aclexplode(nspacl)
        WHERE nspname = 'pglock' AND grantee <> nspowner
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', item.object,
            CASE item.grantee WHEN 0 THEN 'PUBLIC' ELSE item.grantee::regrole::text END);
    END LOOP;
    GRANT USAGE ON SCHEMA pglock TO PUBLIC;
    GRANT SELECT ON pglock.runs, pglock.format_1, pglock.own_runs, pglock.unfinished_runs, pglock.expired_runs
        TO PUBLIC;
    GRANT INSERT (run, key, name, mode, slot, lease, once, tag, host, pid, program) ON pglock.runs TO PUBLIC;
    GRANT UPDATE (ended, outcome, status) ON pglock.own_runs TO PUBLIC;
    GRANT UPDATE (waited_out) ON pglock.unfinished_runs TO PUBLIC;
    GRANT DELETE ON pglock.expired_runs TO PUBLIC;

    PERFORM set_config('role', callers_role, true), set_config('search_path', callers_path, true);
END
$pglock$;
