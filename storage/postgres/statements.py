"""The SQL behind each call of the store. The functions that it names are in `migrations/postgres_*.sql`.

LATERAL with OFFSET 0 keeps a plan to one index probe for each key, whatever the statistics say. Arrays of numbers
arrive as text, from `array`.
"""

from collections.abc import Sequence

import msgspec

COMMIT = """
SELECT perdure.commit(
    $1, $2, $3::text::bigint[], $4::text::bigint[], $5::text::bigint[], $6::text::boolean[],
    $7::text::integer[], $8::text::integer[], $9, $10::text::jsonb
)
"""
SWEEP = "SELECT perdure.sweep($1, $2)"
RELEASE = "SELECT perdure.release($1, $2, $3, $4::text::bigint[])"

# CLAIM, READ, READ_KEPT and FIND give results of one shape: (place, part, number, value, body, cuts).
# `place` counts the keys from 1, and `part` is one of these:
OWNED = 0  # number: the conversation's id; value: the epoch
ROW = 1  # number: the seq; value: whether it is kept
INPUT = 2  # number: its position in the inbox
MARK = 3  # number: the seq; value: the name; body: the note
CLAIM = "SELECT place, part, number, value, bytes, cuts FROM perdure.claim($1, $2, $3, $4, $5::text::bigint[])"
READ = f"""
SELECT k.place, {ROW}, l.seq, l.kept, l.body, l.cuts
FROM unnest($1::text[], $2::text[], $3::text::bigint[]) WITH ORDINALITY k (agent, name, after, place),
LATERAL (SELECT id, base, floor FROM perdure.conversations c WHERE (c.agent, c.name) = (k.agent, k.name) OFFSET 0) c,
LATERAL perdure.rows_after(c.id, c.base, c.floor, k.after) l
ORDER BY k.place, l.seq
"""
CONVERSATION = "(SELECT id FROM perdure.conversations WHERE (agent, name) = ($1, $2))"
READ_KEPT = f"""
SELECT 1, {ROW}, seq, kept, body, cuts FROM perdure.log WHERE conversation = {CONVERSATION} AND kept ORDER BY seq
"""
FIND = f"""
WITH found AS MATERIALIZED (
    SELECT DISTINCT ON (m.name) m.* FROM unnest($3::text[], $4::text[]) span (first, last), LATERAL (
        SELECT conversation, name, seq, note FROM perdure.marks
        WHERE conversation = {CONVERSATION} AND name BETWEEN decode(span.first, 'hex') AND decode(span.last, 'hex')
        OFFSET 0
    ) m
)
SELECT 1, {MARK}, seq, name, note, NULL::bytea FROM found
UNION ALL
SELECT 1, {ROW}, named.seq, NULL, l.body, l.cuts FROM (SELECT DISTINCT conversation, seq FROM found) named,
LATERAL (SELECT body, cuts FROM perdure.log WHERE (conversation, seq) = (named.conversation, named.seq) OFFSET 0) l
"""

PAYLOADS = """
SELECT p.digest, p.body FROM unnest($1::text[], $2::text[], $3::text[]) k (agent, name, digest),
LATERAL (SELECT id FROM perdure.conversations c WHERE (c.agent, c.name) = (k.agent, k.name) OFFSET 0) c,
LATERAL (
    SELECT digest, body FROM perdure.payloads p WHERE (p.conversation, p.digest) = (c.id, decode(k.digest, 'hex'))
    OFFSET 0
) p
"""
POST = """
WITH posted AS (INSERT INTO perdure.inbox (agent, name, id, body) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING)
SELECT perdure.sign($5), (
    SELECT owner FROM perdure.conversations
    WHERE (agent, name) = ($1, $2) AND EXISTS (SELECT FROM perdure.nodes n WHERE n.id = owner)
)
"""
INBOX = """
SELECT k.agent, k.name, i.body FROM unnest($1::text[], $2::text[]) k (agent, name),
LATERAL (SELECT position, body FROM perdure.inbox i WHERE (i.agent, i.name) = (k.agent, k.name) OFFSET 0) i
ORDER BY i.position
"""
_UNKNOWN = "(owner IS DISTINCT FROM $1 OR id NOT IN (SELECT unnest($3::text::bigint[])))"
_UNOWNED = "(owner IS NULL OR owner <> ALL (ARRAY(SELECT id FROM perdure.nodes WHERE id <> $1)))"
# Whatever needs an owner at the time $4 and has none but, perhaps, this node. $3 spares it those that it knows about.
# Of those that are due, it gives the first $5.
SURVEY = f"""
SELECT agent, name, owner = $1, why FROM (
    SELECT agent, name, owner, 'running' AS why FROM perdure.conversations
    WHERE status = 'running' AND agent = ANY ($2) AND {_UNKNOWN}
    UNION ALL (
        SELECT agent, name, owner, 'due' FROM (
            SELECT id, agent, name, owner FROM perdure.conversations WHERE due_at <= $4 ORDER BY due_at OFFSET 0
        ) due
        WHERE agent = ANY ($2) AND {_UNKNOWN} AND {_UNOWNED} LIMIT $5
    )
    UNION ALL
    SELECT agent, name, (SELECT owner FROM perdure.conversations c WHERE (c.agent, c.name) = (i.agent, i.name)), 'mail'
    FROM (SELECT DISTINCT agent, name FROM perdure.inbox WHERE agent = ANY ($2)) i
) wanted
WHERE {_UNOWNED}
"""
UNSERVED = """
SELECT agent, count(*) FROM (
    SELECT agent, name FROM perdure.conversations WHERE status = 'running'
    UNION SELECT agent, name FROM perdure.conversations WHERE due_at <= $2
    UNION SELECT agent, name FROM perdure.inbox
) wanted
WHERE agent <> ALL ($1) AND NOT EXISTS (
    SELECT FROM perdure.conversations c JOIN perdure.nodes n ON n.id = c.owner
    WHERE (c.agent, c.name) = (wanted.agent, wanted.name) OFFSET 0
)
GROUP BY agent
"""
OVERVIEWS = """
SELECT agent, name, status, extract(epoch FROM updated_at)::float8, belongs_to, title, metadata
FROM perdure.conversations
"""
PAGE = OVERVIEWS + "WHERE status <> 'empty' AND {start} ORDER BY agent, name LIMIT $3"
BELONGING_TO = OVERVIEWS + "WHERE belongs_to = $1 AND (agent, name) > ($2, $3) ORDER BY agent, name LIMIT $4"
# A float8 has room for a time's microseconds, so a page starts exactly where the last one ended.
RECENT = f"""{OVERVIEWS}
WHERE {{whose}} AND agent = $2 AND status <> 'empty' AND (updated_at, name) < (to_timestamp($3::float8), $4)
ORDER BY updated_at DESC, name DESC LIMIT $5
"""
USAGE = """
SELECT model, count(*), count(*) FILTER (WHERE estimated), sum(input_tokens), sum(output_tokens),
    sum(reasoning_tokens), sum(cache_read_tokens), sum(cache_write_tokens)
FROM perdure.usage WHERE {whose} AND agent = $2 AND at >= $3 AND at < $4 GROUP BY model
"""
ERASE_USAGE = "DELETE FROM perdure.usage WHERE belongs_to = $1 AND (SELECT true FROM perdure.sign($2))"


def whose(owner: str | None) -> str:
    """Two statements rather than one with an OR, so that each has a plan for its own index."""
    return "$1::text IS NULL" if owner is None else "belongs_to = $1"


def array(values: Sequence[int]) -> str:
    """An array literal. asyncpg's arrays cost more per element, and a catalogue query per connection."""
    elements = msgspec.json.encode(values)[1:-1].decode()
    return f"{{{elements}}}"
