"""The family interface, the parameter table, the criterion, and the blocks that families share."""
