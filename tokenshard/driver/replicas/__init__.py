"""The replicas behind an engine, of which one is a pool of one: routing, failure and rebuilds."""
