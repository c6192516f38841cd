-- `run` names the place of the server that last joined under this id. `lease_until` is by the database's clock. `phase` is the host's
-- own word, and `is_drained` the operator's. `arrivals` counts the sandboxes that were handed to it. `report` is JSON.
ALTER TABLE nodes ADD COLUMN run TEXT NOT NULL DEFAULT '';
ALTER TABLE nodes ADD COLUMN lease_until BIGINT NOT NULL DEFAULT 0;
ALTER TABLE nodes ADD COLUMN phase TEXT NOT NULL DEFAULT 'stopped';
ALTER TABLE nodes ADD COLUMN is_drained BIGINT NOT NULL DEFAULT 0;
ALTER TABLE nodes ADD COLUMN arrivals BIGINT NOT NULL DEFAULT 0;
ALTER TABLE nodes ADD COLUMN toolkit TEXT NOT NULL DEFAULT '';
ALTER TABLE nodes ADD COLUMN report TEXT NOT NULL DEFAULT '{}';

CREATE INDEX sandboxes_by_owner ON sandboxes (owner);

-- What all hosts of a cluster have in common, under the master key.
CREATE TABLE shared_secrets (
    name TEXT PRIMARY KEY,
    sealed TEXT NOT NULL
);
