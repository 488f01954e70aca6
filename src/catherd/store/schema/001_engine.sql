CREATE TABLE definitions (id TEXT PRIMARY KEY, body {json} NOT NULL);

CREATE TABLE runs (
    id TEXT PRIMARY KEY, name TEXT NOT NULL, owner TEXT NOT NULL, session TEXT, key TEXT,
    request TEXT NOT NULL, definition TEXT NOT NULL, status TEXT NOT NULL,
    created {real} NOT NULL, finished {real}, result {json}
);
CREATE UNIQUE INDEX runs_by_key ON runs (owner, key) WHERE key IS NOT NULL;

CREATE TABLE journal (
    id {serial}, run TEXT NOT NULL, task TEXT NOT NULL, key TEXT NOT NULL, kind TEXT NOT NULL,
    at {real} NOT NULL, body {json} NOT NULL
);
CREATE INDEX journal_by_task ON journal (run, task{and_id});

-- `fresh` marks a run that nobody has begun. `strikes` counts the workers that died on a mailbox while its journal
-- stood at `progress`. `shunned` is the version of the team that could not handle it.
CREATE TABLE mailboxes (
    run TEXT NOT NULL, task TEXT NOT NULL, queue TEXT NOT NULL, epoch INTEGER NOT NULL, worker TEXT,
    due {real}, busy INTEGER NOT NULL, mail INTEGER NOT NULL, fresh INTEGER NOT NULL DEFAULT 0,
    strikes INTEGER NOT NULL DEFAULT 0, progress INTEGER, shunned TEXT, PRIMARY KEY (run, task)
) {clustered};
CREATE INDEX mailboxes_held ON mailboxes (worker) WHERE worker IS NOT NULL;
CREATE INDEX mailboxes_by_due ON mailboxes (fresh, queue, due) WHERE worker IS NULL AND due IS NOT NULL;

CREATE TABLE ledger (
    run TEXT NOT NULL, key TEXT NOT NULL, task TEXT NOT NULL, state TEXT NOT NULL, position INTEGER NOT NULL,
    body {json} NOT NULL, PRIMARY KEY (run, key)
);
CREATE INDEX ledger_by_position ON ledger (run, position);

CREATE TABLE counters (
    account TEXT NOT NULL, name TEXT NOT NULL, used {real} NOT NULL, held {real} NOT NULL,
    PRIMARY KEY (account, name)
) {clustered};

CREATE TABLE reviews (
    id TEXT PRIMARY KEY, run TEXT NOT NULL, task TEXT NOT NULL, kind TEXT NOT NULL, status TEXT NOT NULL,
    created {real} NOT NULL, expires {real}, body {json} NOT NULL
);
CREATE INDEX reviews_open ON reviews (run) WHERE status = 'open';
