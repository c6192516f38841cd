-- A change to what hosts keep in memory raises its topic's revision, and tells them, in its own transaction. The triggers
-- are deferred, so that this row is the last lock that a transaction takes.
CREATE TABLE revisions (
    topic TEXT PRIMARY KEY,
    revision BIGINT NOT NULL DEFAULT 0
);
INSERT INTO revisions (topic) VALUES ('functions'), ('keys'), ('orgs'), ('secrets'), ('templates');

CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE revisions SET revision = revision + 1 WHERE topic = TG_ARGV[0];
    PERFORM pg_notify('hearth', '');
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER announce AFTER INSERT OR DELETE OR UPDATE OF current_version ON functions
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION announce('functions');
CREATE CONSTRAINT TRIGGER announce AFTER UPDATE ON versions
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION announce('functions');
CREATE CONSTRAINT TRIGGER announce AFTER DELETE OR UPDATE ON api_keys
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION announce('keys');
CREATE CONSTRAINT TRIGGER announce AFTER UPDATE ON orgs
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION announce('orgs');
CREATE CONSTRAINT TRIGGER announce AFTER INSERT OR DELETE OR UPDATE ON secrets
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION announce('secrets');
CREATE CONSTRAINT TRIGGER announce AFTER DELETE OR UPDATE ON template_tags
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION announce('templates');
CREATE CONSTRAINT TRIGGER announce AFTER DELETE ON releases
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION announce('templates');

-- Hosts read all of `nodes` each time, so it needs no revision.
CREATE CONSTRAINT TRIGGER announce AFTER UPDATE ON nodes INITIALLY DEFERRED FOR EACH ROW
    WHEN ((OLD.phase, OLD.is_drained, OLD.arrivals) <> (NEW.phase, NEW.is_drained, NEW.arrivals))
    EXECUTE FUNCTION announce('nodes');

CREATE FUNCTION clock_millis() RETURNS BIGINT LANGUAGE sql
    AS $$ SELECT (EXTRACT(EPOCH FROM clock_timestamp()) * 1000)::BIGINT $$;

-- The store is marked with this, so that no other database's collector deletes in it.
CREATE TABLE cluster (id TEXT PRIMARY KEY);
INSERT INTO cluster (id) VALUES ('cluster-' || substr(md5(random()::TEXT || clock_timestamp()::TEXT), 1, 16));
