-- Which programs may use the store --------------------------------------------------------------------------------

-- The oldest schema version whose programs can still use this store. Only `require_version` changes it.
CREATE TABLE perdure.compatibility (oldest integer PRIMARY KEY);
INSERT INTO perdure.compatibility VALUES (1);

-- A migration that breaks older programs calls this first. It fails if one of them is alive, and shuts out the rest.
CREATE FUNCTION perdure.require_version(required integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    older integer[];
    alive integer;
BEGIN
    PERFORM pg_advisory_xact_lock(1349674097, 1);  -- the lock of `enrol`: no node joins until the migration ends
    -- Through JSON, because at version 1 there is no such column.
    older := ARRAY(SELECT id FROM perdure.nodes n WHERE coalesce((to_jsonb(n) -> 'version')::integer, 1) < required);
    SELECT count(*) INTO alive FROM perdure.nodes
    WHERE id = ANY (older) AND expires_at >= clock_timestamp() AND NOT pg_try_advisory_xact_lock_shared(beacon);
    IF alive > 0 THEN
        RAISE USING ERRCODE = 'PD001', MESSAGE = format(
            'This Postgres store must be migrated to schema version %s, but an older Perdure is still running on it '
            '(live nodes: %s). Stop every older node, then start this one again. Nothing was changed.', required, alive
        );
    END IF;
    DELETE FROM perdure.nodes WHERE id = ANY (older);
    PERFORM perdure.evict();
    UPDATE perdure.compatibility SET oldest = required;
END $$;

SELECT perdure.require_version(2);

-- Each session states its program's schema version in a setting. Those of version 1 do not.
CREATE FUNCTION perdure.session_version() RETURNS integer LANGUAGE sql STABLE AS $$
    SELECT coalesce(nullif(current_setting('perdure.version', true), ''), '1')::integer
$$;

-- As before, and it refuses a program that is too old: one that was frozen or cut off during a migration.
CREATE OR REPLACE FUNCTION perdure.sign(node integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(1349674098, node) FROM perdure.compatibility
    WHERE oldest <= perdure.session_version();
    IF NOT FOUND THEN
        RAISE USING ERRCODE = 'PD001', MESSAGE = format(
            'This Postgres store was migrated, and a Perdure of schema version %s can no longer use it. '
            'Upgrade Perdure on this node.', perdure.session_version()
        );
    END IF;
END $$;

-- An older node may have checked the version just before the migration, and be waiting inside `enrol`.
CREATE FUNCTION perdure.admit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM perdure.sign(NEW.id);
    NEW.version := perdure.session_version();
    RETURN NEW;
END $$;
ALTER TABLE perdure.nodes ADD COLUMN version integer NOT NULL;
CREATE TRIGGER admit BEFORE INSERT ON perdure.nodes FOR EACH ROW EXECUTE FUNCTION perdure.admit();

-- As before, but it spares a session that holds the lock of `enrol`: that has signed, and its row is not visible yet.
CREATE OR REPLACE FUNCTION perdure.evict() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    signed record;
BEGIN
    FOR signed IN
        WITH held AS MATERIALIZED (
            SELECT pid, classid, objid, granted FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2
                AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        )
        SELECT pid, objid::integer AS node FROM held
        WHERE classid = 1349674098
            AND pid NOT IN (SELECT pid FROM held WHERE classid = 1349674097 AND objid = 1 AND granted)
    LOOP
        IF NOT EXISTS (SELECT FROM perdure.nodes WHERE id = signed.node) THEN
            BEGIN
                PERFORM pg_terminate_backend(signed.pid);
            EXCEPTION WHEN insufficient_privilege THEN
                NULL;  -- a node that connects as another role
            END;
        END IF;
    END LOOP;
END $$;

-- Tables. No statement here rewrites one. -------------------------------------------------------------------------

-- "Mark" now means an entry of the index.
ALTER TABLE perdure.conversations RENAME COLUMN marked_at TO unswept_since;
ALTER TABLE perdure.conversations RENAME COLUMN marked_floor TO unswept_floor;

ALTER TABLE perdure.conversations
    ADD COLUMN base bigint NOT NULL DEFAULT 0,
    ADD COLUMN due_at float8;  -- in Unix time; null means never
CREATE INDEX due ON perdure.conversations (due_at) WHERE due_at IS NOT NULL;

-- `belongs_to` is the person whose conversation it is. `owner` is the node that writes it.
ALTER TABLE perdure.conversations
    ADD COLUMN belongs_to text COLLATE "C",
    ADD COLUMN title text,
    ADD COLUMN metadata text;  -- a JSON object; jsonb would refuse a NUL in it
CREATE INDEX belonging ON perdure.conversations (belongs_to, agent, name) WHERE belongs_to IS NOT NULL;
CREATE INDEX recent ON perdure.conversations (agent, updated_at, name) WHERE status <> 'empty';
CREATE INDEX recent_of_owner ON perdure.conversations (belongs_to, agent, updated_at, name)
    WHERE status <> 'empty' AND belongs_to IS NOT NULL;

-- One row for each model request. It names no conversation, and outlives its own.
CREATE TABLE perdure.usage (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,  -- logical replication needs a key to pass a deletion on
    agent text COLLATE "C" NOT NULL,
    belongs_to text COLLATE "C",
    at float8 NOT NULL,
    model text NOT NULL,
    estimated boolean NOT NULL,
    input_tokens integer NOT NULL,
    output_tokens integer NOT NULL,
    reasoning_tokens integer NOT NULL,
    cache_read_tokens integer NOT NULL,
    cache_write_tokens integer NOT NULL
);
CREATE INDEX usage_of_agent ON perdure.usage (agent, at);
CREATE INDEX usage_of_owner ON perdure.usage (belongs_to, agent, at) WHERE belongs_to IS NOT NULL;

CREATE TABLE perdure.marks (
    conversation bigint NOT NULL,
    name bytea NOT NULL,
    seq bigint NOT NULL,
    note bytea NOT NULL,
    PRIMARY KEY (conversation, name)
);

-- Where payloads go back into the body, as storage/payloads.py packs it. Null if the body is whole.
ALTER TABLE perdure.log ADD COLUMN cuts bytea;

CREATE TABLE perdure.payloads (
    conversation bigint NOT NULL,
    digest bytea NOT NULL,
    body bytea NOT NULL,
    PRIMARY KEY (conversation, digest)
);

-- As for the log: pglz is too slow.
DO $$ BEGIN
    EXECUTE 'ALTER TABLE perdure.payloads ALTER body SET COMPRESSION lz4';
EXCEPTION WHEN feature_not_supported OR syntax_error THEN
    ALTER TABLE perdure.payloads ALTER body SET STORAGE EXTERNAL;
END $$;

-- Calls ------------------------------------------------------------------------------------------------------------

DROP FUNCTION perdure.rows_after;
CREATE FUNCTION perdure.rows_after(of_conversation bigint, base bigint, floor bigint, after bigint)
RETURNS TABLE (seq bigint, kept boolean, body bytea, cuts bytea) LANGUAGE sql STABLE AS $$
    SELECT l.seq, l.kept, l.body, l.cuts FROM perdure.log l
    WHERE l.conversation = of_conversation AND l.seq > CASE WHEN after > 0 THEN after ELSE base - 1 END
        AND (after > 0 OR l.seq >= floor OR l.kept)
    OFFSET 0
$$;

-- For each conversation won, by its place in the arrays: (0, id, epoch), then (1, seq, kept, body, cuts) for its
-- rows, then (2, position, body) for its inbox.
DROP FUNCTION perdure.claim;
CREATE FUNCTION perdure.claim(node integer, this_call bigint, agents text[], names text[], afters bigint[])
RETURNS TABLE (place bigint, part integer, number bigint, value bigint, bytes bytea, cuts bytea) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM perdure.sign(node);
    INSERT INTO perdure.conversations (agent, name)
    SELECT k.agent, k.name FROM unnest(agents, names) k (agent, name)
    WHERE NOT EXISTS (SELECT FROM perdure.conversations c WHERE (c.agent, c.name) = (k.agent, k.name) OFFSET 0)
    ORDER BY 1, 2 ON CONFLICT DO NOTHING;

    UPDATE perdure.conversations SET owner = node, epoch = epoch + 1, sealed = 0, call = this_call
    WHERE id = ANY (ARRAY(
        SELECT c.id FROM perdure.conversations c
        WHERE c.id = ANY (ARRAY(
            SELECT (SELECT id FROM perdure.conversations WHERE (agent, name) = (k.agent, k.name))
            FROM unnest(agents, names) k (agent, name)
        )) AND CASE WHEN c.owner = node THEN c.call < this_call
            ELSE NOT EXISTS (SELECT FROM perdure.nodes n WHERE n.id = c.owner) END
        ORDER BY c.id FOR NO KEY UPDATE
    ));

    -- A new statement, so its snapshot has every write that the locks above waited for.
    RETURN QUERY
    SELECT k.place, r.* FROM unnest(agents, names, afters) WITH ORDINALITY k (agent, name, after, place),
    LATERAL (SELECT * FROM perdure.conversations c WHERE (c.agent, c.name) = (k.agent, k.name) OFFSET 0) c,
    LATERAL (
        SELECT 0, c.id, c.epoch, NULL::bytea, NULL::bytea
        UNION ALL SELECT 1, l.seq, l.kept::integer, l.body, l.cuts
            FROM perdure.rows_after(c.id, c.base, c.floor, k.after) l
        UNION ALL SELECT 2, i.position, 0, i.body, NULL
            FROM perdure.inbox i WHERE (i.agent, i.name) = (k.agent, k.name)
        OFFSET 0
    ) r
    WHERE c.owner = node AND c.call = this_call ORDER BY 1, 2, 3;
END $$;

-- `row_cuts` holds [seq, cuts] for rows just added. `places` holds [digest, start, size] for payloads in `bodies`.
CREATE FUNCTION perdure.add_payloads(of_conversation bigint, row_cuts jsonb, places jsonb, bodies bytea)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    pair jsonb;
BEGIN
    FOR pair IN SELECT jsonb_array_elements(row_cuts) LOOP
        UPDATE perdure.log SET cuts = decode(pair ->> 1, 'base64')
        WHERE conversation = of_conversation AND seq = (pair -> 0)::bigint;
    END LOOP;
    INSERT INTO perdure.payloads (conversation, digest, body)
    SELECT of_conversation, decode(place ->> 0, 'base64'), substr(bodies, (place -> 1)::integer, (place -> 2)::integer)
    FROM jsonb_array_elements(places) place
    ON CONFLICT DO NOTHING;
END $$;

-- Delete what belonged to the rows that a user's deletion has just dropped. A cut is 40 bytes, and its digest is first.
CREATE FUNCTION perdure.erase(of_conversation bigint, below bigint) RETURNS void LANGUAGE sql AS $$
    DELETE FROM perdure.marks WHERE conversation = of_conversation AND seq < below;
    DELETE FROM perdure.payloads WHERE conversation = of_conversation AND digest NOT IN (
        SELECT substr(l.cuts, start, 32) FROM perdure.log l, generate_series(1, length(l.cuts), 40) start
        WHERE l.conversation = of_conversation AND l.seq >= below
    );
$$;

-- The arrays hold one element per row, ordered by id; seq 0 stands in for a write with no rows. `bodies` is all
-- the bodies end to end, and then the payloads. `changes` describes the writes that do more than add whole rows: see
-- storage/postgres/group.py. Returns the ids that are stale.
CREATE OR REPLACE FUNCTION perdure.commit(
    node integer, this_call bigint, ids bigint[], epochs bigint[], seqs bigint[], kepts boolean[], starts integer[],
    sizes integer[], bodies bytea, changes jsonb
) RETURNS SETOF bigint LANGUAGE plpgsql AS $$
DECLARE
    stale bigint[];
    change record;
    target record;
BEGIN
    PERFORM perdure.sign(node);
    -- A presumed conversation is made here. If its name is taken, no row has the write's id, so the write is stale.
    IF changes @? '$[*].creates' THEN
        INSERT INTO perdure.conversations (id, agent, name, owner, epoch) OVERRIDING SYSTEM VALUE
        SELECT id, creates[1], creates[2], node, 1 FROM jsonb_to_recordset(changes) AS (id bigint, creates text[])
        WHERE creates IS NOT NULL
        ORDER BY creates[1] COLLATE "default", creates[2] COLLATE "default"  -- as in `claim`, so the two cannot deadlock
        ON CONFLICT DO NOTHING;
    END IF;
    -- The lock is the fence: it waits for a claim in progress, and then checks the epoch that the claim left.
    -- A failover to a lagging replica keeps the epoch and loses rows, so a write must also follow on from the log.
    WITH fenced AS MATERIALIZED (
        SELECT w.*, (
            SELECT c.sealed FROM perdure.conversations c
            WHERE c.id = w.id AND c.epoch = w.epoch AND c.owner = node AND (
                w.after <= c.sealed OR EXISTS (SELECT FROM perdure.log WHERE conversation = w.id AND seq >= w.after)
            ) FOR NO KEY UPDATE
        ) FROM (
            SELECT r.*, min(seq) OVER (PARTITION BY id) - 1 AS after
            FROM (SELECT unnest(ids), unnest(epochs), unnest(seqs), unnest(kepts), unnest(starts), unnest(sizes))
                r (id, epoch, seq, kept, start, size)
        ) w
    ), added AS (
        INSERT INTO perdure.log (conversation, seq, kept, body)
        SELECT id, seq, kept, substr(bodies, start, size) FROM fenced WHERE seq > sealed
        ON CONFLICT DO NOTHING
    )
    SELECT ARRAY(SELECT id FROM fenced WHERE sealed IS NULL) INTO stale;
    IF cardinality(stale) > 0 THEN
        RETURN QUERY SELECT unnest(stale);
    END IF;
    IF changes = '[]' THEN
        RETURN;
    END IF;

    FOR change IN
        SELECT * FROM jsonb_to_recordset(changes) AS (
            id bigint, last bigint, status text, floor bigint, base bigint, due float8, cuts jsonb, payloads jsonb,
            marks jsonb, drops jsonb, erased_below bigint, consumed text[], listing text[], usage jsonb
        )
        WHERE id <> ALL (stale)
    LOOP
        UPDATE perdure.conversations SET
            status = coalesce(change.status, status),
            floor = coalesce(change.floor, floor),
            base = coalesce(change.base, base),
            due_at = nullif(coalesce(change.due, due_at), 'Infinity'),
            updated_at = CASE WHEN change.status IS NULL AND change.floor IS NULL THEN updated_at
                ELSE clock_timestamp() END,
            unswept_since = CASE WHEN change.status IS NULL AND change.floor IS NULL THEN unswept_since
                ELSE coalesce(unswept_since, clock_timestamp()) END,
            unswept_floor = CASE WHEN unswept_since IS NULL THEN coalesce(change.floor, floor) ELSE unswept_floor END,
            sealed = coalesce(
                change.last, greatest(sealed, (SELECT max(seq) FROM perdure.log WHERE conversation = change.id))
            ),
            call = this_call
        WHERE id = change.id AND coalesce(change.last > sealed, this_call > call)
        RETURNING agent, name, belongs_to INTO target;
        CONTINUE WHEN NOT FOUND;  -- a repeat

        IF change.listing IS NOT NULL THEN
            UPDATE perdure.conversations
            SET belongs_to = change.listing[1], title = change.listing[2], metadata = change.listing[3]
            WHERE id = change.id;
        END IF;
        IF change.usage IS NOT NULL THEN
            INSERT INTO perdure.usage (
                agent, belongs_to, at, model, estimated,
                input_tokens, output_tokens, reasoning_tokens, cache_read_tokens, cache_write_tokens
            )
            SELECT target.agent, coalesce(change.listing[1], target.belongs_to),
                (u -> 0)::float8, u ->> 1, (u -> 2)::boolean,
                (u -> 3)::integer, (u -> 4)::integer, (u -> 5)::integer, (u -> 6)::integer, (u -> 7)::integer
            FROM jsonb_array_elements(change.usage) u;
        END IF;
        IF change.cuts IS NOT NULL THEN
            PERFORM perdure.add_payloads(change.id, change.cuts, change.payloads, bodies);
        END IF;
        IF change.marks IS NOT NULL THEN
            INSERT INTO perdure.marks (conversation, name, seq, note)
            SELECT change.id, decode(mark ->> 0, 'base64'), (mark -> 1)::bigint, decode(mark ->> 2, 'base64')
            FROM jsonb_array_elements(change.marks) mark
            ON CONFLICT (conversation, name) DO UPDATE SET seq = excluded.seq, note = excluded.note;
        END IF;
        FOR i IN 0 .. coalesce(jsonb_array_length(change.drops), 0) - 1 LOOP
            DELETE FROM perdure.log WHERE conversation = change.id
                AND seq >= (change.drops -> i -> 0)::bigint AND seq < (change.drops -> i -> 1)::bigint;
        END LOOP;
        IF change.erased_below IS NOT NULL THEN
            PERFORM perdure.erase(change.id, change.erased_below);
        END IF;
        IF change.consumed IS NOT NULL THEN
            DELETE FROM perdure.inbox WHERE (agent, name) = (target.agent, target.name) AND id = ANY (change.consumed);
        END IF;
    END LOOP;
END $$;

-- Returns whether any released conversation needs a new owner.
CREATE OR REPLACE FUNCTION perdure.release(node integer, agents text[], names text[], epochs bigint[])
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    held record;
    wanted boolean;
    orphaned boolean := false;
BEGIN
    PERFORM perdure.sign(node);
    FOR held IN
        SELECT (SELECT id FROM perdure.conversations WHERE (agent, name) = (k.agent, k.name)), k.epoch
        FROM unnest(agents, names, epochs) k (agent, name, epoch) ORDER BY 1
    LOOP
        UPDATE perdure.conversations c SET owner = NULL WHERE id = held.id AND epoch = held.epoch AND owner = node
        RETURNING status = 'running' OR (due_at <= extract(epoch FROM clock_timestamp())) IS TRUE
            OR EXISTS (SELECT FROM perdure.inbox i WHERE (i.agent, i.name) = (c.agent, c.name))
        INTO wanted;
        orphaned := orphaned OR (FOUND AND wanted);
    END LOOP;
    RETURN orphaned;
END $$;

-- Expire one bounded batch. Returns the count of rows, or null if nothing is left to do.
CREATE OR REPLACE FUNCTION perdure.sweep(node integer, age float8) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    most CONSTANT integer := 8192;
    before CONSTANT timestamptz := clock_timestamp() - least(age, 1e10) * interval '1 second';
    unswept record;
    deleted integer;
    total integer;
BEGIN
    PERFORM perdure.sign(node);
    FOR unswept IN
        SELECT id, CASE WHEN updated_at > before THEN unswept_floor
            WHEN status IN ('running', 'waiting') THEN floor ELSE 1::bigint << 62 END AS below
        FROM perdure.conversations WHERE unswept_since <= before
        ORDER BY unswept_since LIMIT 128 FOR NO KEY UPDATE SKIP LOCKED
    LOOP
        total := coalesce(total, 0);
        DELETE FROM perdure.log WHERE conversation = unswept.id AND seq = ANY (ARRAY(
            SELECT seq FROM perdure.log WHERE conversation = unswept.id AND seq < unswept.below AND NOT kept
            LIMIT most - total
        ));
        GET DIAGNOSTICS deleted = ROW_COUNT;
        total := total + deleted;
        EXIT WHEN total = most;
        UPDATE perdure.conversations SET unswept_since = CASE WHEN updated_at > before THEN updated_at END,
            unswept_floor = floor
        WHERE id = unswept.id;
    END LOOP;
    RETURN total;
END $$;
