CREATE TABLE entries (
    scope TEXT NOT NULL, key TEXT NOT NULL, label TEXT NOT NULL, version INTEGER NOT NULL,
    run TEXT, owner TEXT, session TEXT, at {real} NOT NULL, expires {real}, body {json} NOT NULL,
    PRIMARY KEY (scope, key)
);
CREATE INDEX entries_by_label ON entries (scope, label, at);

CREATE TABLE lanes (position {serial}, lane TEXT NOT NULL, run TEXT NOT NULL, slot TEXT NOT NULL);
CREATE INDEX lanes_in_order ON lanes (lane, position);
CREATE INDEX lanes_by_run ON lanes (run, slot);
