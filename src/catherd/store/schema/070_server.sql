CREATE INDEX runs_by_name ON runs (name, id);
CREATE INDEX runs_by_owner ON runs (owner, id);
CREATE INDEX runs_gone_wrong ON runs (id) WHERE status IN ('failed', 'cancelled');
CREATE INDEX journal_alerts ON journal (id) WHERE kind = 'alert';

-- A correction outlives its run, so it says by itself whose it is.
CREATE TABLE corrections (
    id {serial}, run TEXT NOT NULL, owner TEXT NOT NULL, session TEXT, contract TEXT NOT NULL, body {json} NOT NULL
);
CREATE INDEX corrections_by_run ON corrections (run);

CREATE TABLE api_keys (
    id TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, role TEXT NOT NULL, budget {json} NOT NULL,
    created {real} NOT NULL, revoked {real}
);

CREATE TABLE sign_ins (hash TEXT PRIMARY KEY, key TEXT NOT NULL, expires {real} NOT NULL);

CREATE TABLE audit (
    id {serial}, at {real} NOT NULL, who TEXT NOT NULL, key TEXT NOT NULL, action TEXT NOT NULL,
    run TEXT, agent TEXT, detail TEXT NOT NULL
);
