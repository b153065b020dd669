-- pglock's record, format 1. It can be applied again at any time, which repairs the grants.
-- DROP SCHEMA pglock CASCADE undoes it.
DO $pglock$
DECLARE
  found_name text;
  granted record;
BEGIN
  -- Two of these at once take turns.
  PERFORM pg_catalog.pg_advisory_xact_lock(1885826051, 0);

  IF NOT EXISTS (
    SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    WHERE nspname = 'pglock' AND relname = 'runs'
  ) THEN
    SELECT pubname INTO found_name FROM pg_catalog.pg_publication WHERE puballtables;
    IF FOUND THEN
      RAISE 'publication "%" has all tables, so a new table would stop its subscribers', found_name
        USING ERRCODE = 'object_not_in_prerequisite_state';
    END IF;

    IF pg_catalog.to_regnamespace('pglock') IS NULL THEN
      CREATE SCHEMA pglock;
    END IF;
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
      started timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
      ended timestamptz,
      outcome text,
      status int,
      waited_out boolean NOT NULL DEFAULT false,
      PRIMARY KEY (run, key)
    );
    CREATE INDEX runs_by_key ON pglock.runs (key, started);
    CREATE INDEX runs_unfinished ON pglock.runs (key) WHERE ended IS NULL AND NOT waited_out;
    CREATE INDEX runs_by_id ON pglock.runs (key, once) WHERE once IS NOT NULL;
    CREATE INDEX runs_by_age ON pglock.runs (started) WHERE once IS NULL;

    -- Its name is the format's version.
    CREATE TABLE pglock.format_1 (created timestamptz PRIMARY KEY);
    INSERT INTO pglock.format_1 VALUES (pg_catalog.clock_timestamp());

    -- Other roles change the table only through these.
    CREATE VIEW pglock.own_runs AS
      SELECT run, ended, outcome, status FROM pglock.runs WHERE role = session_user AND ended IS NULL;
    CREATE VIEW pglock.unfinished_runs AS
      SELECT run, key, waited_out FROM pglock.runs WHERE ended IS NULL AND NOT waited_out;
    CREATE VIEW pglock.expired_runs AS
      SELECT ctid AS place FROM pglock.runs
      WHERE (ended IS NOT NULL OR waited_out) AND (
        once IS NULL AND started < pg_catalog.now() - interval '90 days'
        OR started < (
          SELECT started FROM pglock.runs newer WHERE newer.key = runs.key
          ORDER BY started DESC OFFSET 999 LIMIT 1));
  ELSIF pg_catalog.to_regclass('pglock.format_1') IS NULL THEN
    RAISE 'pglock.runs is not in format 1: a later pglock or another program made it';
  END IF;

  -- Default privileges may have handed out more, and TRIGGER is as good as ownership.
  FOR granted IN
    SELECT DISTINCT 'TABLE ' || c.oid::regclass AS object, grantee
    FROM pg_catalog.pg_class c, pg_catalog.aclexplode(relacl)
    WHERE relnamespace = pg_catalog.to_regnamespace('pglock') AND grantee <> relowner
      AND relname IN ('runs', 'format_1', 'own_runs', 'unfinished_runs', 'expired_runs')
    UNION SELECT 'SCHEMA pglock', grantee FROM pg_catalog.pg_namespace, pg_catalog.aclexplode(nspacl)
    WHERE nspname = 'pglock' AND grantee <> nspowner
  LOOP
    EXECUTE pg_catalog.format('REVOKE ALL ON %s FROM %s CASCADE', granted.object,
      CASE granted.grantee WHEN 0 THEN 'PUBLIC' ELSE granted.grantee::regrole::text END);
  END LOOP;
  GRANT USAGE ON SCHEMA pglock TO PUBLIC;
  GRANT SELECT ON pglock.runs, pglock.format_1, pglock.own_runs, pglock.unfinished_runs, pglock.expired_runs
    TO PUBLIC;
  GRANT INSERT (run, key, name, mode, slot, lease, once, tag, host, pid, program) ON pglock.runs TO PUBLIC;
  GRANT UPDATE (ended, outcome, status) ON pglock.own_runs TO PUBLIC;
  GRANT UPDATE (waited_out) ON pglock.unfinished_runs TO PUBLIC;
  GRANT DELETE ON pglock.expired_runs TO PUBLIC;
END
$pglock$;
