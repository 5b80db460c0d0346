-- Counts the times the store was opened, so that epochs rise across restarts with no write per claim.
CREATE TABLE openings (count INTEGER NOT NULL);
INSERT INTO openings VALUES (0);

CREATE TABLE conversations (
    id INTEGER PRIMARY KEY,
    agent TEXT NOT NULL,
    name TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'empty',
    floor INTEGER NOT NULL DEFAULT 0,
    updated_at REAL NOT NULL DEFAULT 0,
    -- The oldest change that no sweep has covered, and the floor as it then stood. Null: nothing more can expire.
    marked_at REAL,
    marked_floor INTEGER NOT NULL DEFAULT 0,
    filed INTEGER NOT NULL DEFAULT 0,  -- its rows in journal entries up to this position are already in the log
    UNIQUE (agent, name)
);
CREATE INDEX running ON conversations (agent, name) WHERE status = 'running';
CREATE INDEX listed ON conversations (agent, name) WHERE status <> 'empty';
CREATE INDEX unswept ON conversations (marked_at) WHERE marked_at IS NOT NULL;

-- Not WITHOUT ROWID: there, every search that passes a large row reads all of it.
CREATE TABLE log (
    conversation INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    kept INTEGER NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (conversation, seq)
);

-- Recent group commits, each as MessagePack: [[conversation, [[seq, kept, body], ...]], ...].
CREATE TABLE journal (position INTEGER PRIMARY KEY, entry BLOB NOT NULL);

CREATE TABLE inbox (
    position INTEGER PRIMARY KEY,
    agent TEXT NOT NULL,
    name TEXT NOT NULL,
    id TEXT NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (agent, name, id)
);
