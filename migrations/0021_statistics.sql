-- A new column has no statistics, and autovacuum collects none until a tenth of its table has changed. Until then,
-- PostgreSQL expects `IS NULL` of one row in 200, and so reads whole indexes. These tables have gained such columns.
DO $$
DECLARE
    name regclass;
BEGIN
    FOREACH name IN ARRAY '{all_resources, keys, cases, files}'::regclass[] LOOP
        -- Not an empty table: PostgreSQL would then prefer sequential scans of it, even after it has grown.
        IF pg_relation_size(name) > 0 THEN
            EXECUTE format('ANALYZE %s', name);
        END IF;
    END LOOP;
END
$$;
