"""The strategy, the topology, parallel layers and pipeline schedules."""
