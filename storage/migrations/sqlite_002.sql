-- The oldest schema version whose programs can still use this store. A migration that breaks them raises it.
CREATE TABLE compatibility (oldest INTEGER NOT NULL);
INSERT INTO compatibility VALUES (2);

-- "Mark" now means an entry of the index.
ALTER TABLE conversations RENAME COLUMN marked_at TO unswept_since;
ALTER TABLE conversations RENAME COLUMN marked_floor TO unswept_floor;

ALTER TABLE conversations ADD COLUMN base INTEGER NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN due_at REAL;  -- in Unix time; null means never
CREATE INDEX due ON conversations (due_at) WHERE due_at IS NOT NULL;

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
