CREATE INDEX runs_by_session ON runs (session, id) WHERE session IS NOT NULL;
CREATE INDEX runs_gone_wrong_by_name ON runs (name, status, id) WHERE status IN ('failed', 'cancelled');
DROP INDEX runs_gone_wrong;
CREATE INDEX runs_gone_wrong ON runs (status, id) WHERE status IN ('failed', 'cancelled');
