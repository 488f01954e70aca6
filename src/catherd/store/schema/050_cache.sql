CREATE TABLE cache (key TEXT PRIMARY KEY, expires {real} NOT NULL, used {real} NOT NULL, body {json} NOT NULL);
CREATE INDEX cache_by_use ON cache (used);
CREATE INDEX cache_by_expiry ON cache (expires);
