"""The module names that release 0.1.0's scripts and samplers still ask for after an upgrade."""
