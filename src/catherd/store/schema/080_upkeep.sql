CREATE INDEX reviews_by_run ON reviews (run);
CREATE INDEX audit_by_run ON audit (run) WHERE run IS NOT NULL;
