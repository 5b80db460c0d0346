-- The oldest schema version whose programs can still use this store. A migration that breaks them raises it.
CREATE TABLE compatibility (oldest INTEGER NOT NULL);
INSERT INTO compatibility VALUES (2);

-- "Mark" now means an entry of the index.
ALTER TABLE conversations RENAME COLUMN marked_at TO unswept_since;
ALTER TABLE conversations RENAME COLUMN marked_floor TO unswept_floor;

ALTER TABLE conversations ADD COLUMN base INTEGER NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN due_at REAL;  -- in Unix time; null means never
CREATE INDEX due ON conversations (due_at) WHERE due_at IS NOT NULL;

ALTER TABLE conversations ADD COLUMN belongs_to TEXT;
ALTER TABLE conversations ADD COLUMN title TEXT;
ALTER TABLE conversations ADD COLUMN metadata TEXT;  -- a JSON object
CREATE INDEX belonging ON conversations (belongs_to, agent, name) WHERE belongs_to IS NOT NULL;
CREATE INDEX recent ON conversations (agent, updated_at, name) WHERE status <> 'empty';
CREATE INDEX recent_of_owner ON conversations (belongs_to, agent, updated_at, name)
    WHERE status <> 'empty' AND belongs_to IS NOT NULL;

-- One row for each model request. It names no conversation, and outlives its own.
CREATE TABLE usage (
    agent TEXT NOT NULL,
    belongs_to TEXT,
    at REAL NOT NULL,
    model TEXT NOT NULL,
    estimated INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    reasoning_tokens INTEGER NOT NULL,
    cache_read_tokens INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL
);
CREATE INDEX usage_of_agent ON usage (agent, at);
CREATE INDEX usage_of_owner ON usage (belongs_to, agent, at) WHERE belongs_to IS NOT NULL;

CREATE TABLE marks (
    conversation INTEGER NOT NULL,
    name BLOB NOT NULL,
    seq INTEGER NOT NULL,
    note BLOB NOT NULL,
    PRIMARY KEY (conversation, name)
) WITHOUT ROWID;

-- Where payloads go back into the body, as storage/payloads.py packs it. Null if the body is whole.
ALTER TABLE log ADD COLUMN cuts BLOB;

CREATE TABLE payloads (
    conversation INTEGER NOT NULL,
    digest BLOB NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (conversation, digest)
);
